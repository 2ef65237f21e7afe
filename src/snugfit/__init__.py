"""Fine-tune any PyTorch or Hugging Face model inside the memory that you name.

The names below are the whole public interface. They are imported on first use, so that the
command can answer `--help` without loading PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from snugfit.version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from snugfit.api.commands import chat as chat
    from snugfit.api.commands import evaluate as evaluate
    from snugfit.api.commands import export as export
    from snugfit.api.commands import plan as plan
    from snugfit.api.commands import predict as predict
    from snugfit.api.commands import train as train
    from snugfit.checkpoint.checkpointer import Checkpointer as Checkpointer
    from snugfit.checkpoint.contract import TrainableParameterContract as TrainableParameterContract
    from snugfit.compiler.capture import capture as capture
    from snugfit.errors import BudgetError as BudgetError
    from snugfit.errors import CaptureError as CaptureError
    from snugfit.errors import CheckpointError as CheckpointError
    from snugfit.errors import ContractError as ContractError
    from snugfit.errors import NonFiniteError as NonFiniteError
    from snugfit.errors import OptimizationError as OptimizationError
    from snugfit.errors import SnugfitError as SnugfitError
    from snugfit.errors import SnugfitWarning as SnugfitWarning
    from snugfit.errors import StorageError as StorageError
    from snugfit.errors import WorkerError as WorkerError
    from snugfit.graph.step_graph import Graph as Graph
    from snugfit.integrations.set_budget import set_budget as set_budget
    from snugfit.models.quantize import quantize as quantize
    from snugfit.planner.config import MemoryOptimizationConfig as MemoryOptimizationConfig
    from snugfit.planner.memory_analysis import MemoryAnalysis as MemoryAnalysis
    from snugfit.planner.memory_optimizer import (
        MemoryOptimizationReport as MemoryOptimizationReport,
    )
    from snugfit.planner.memory_optimizer import MemoryOptimizer as MemoryOptimizer
    from snugfit.planner.plan import Plan as Plan
    from snugfit.quantization.calibration_methods import Calibration as Calibration
    from snugfit.quantization.quantized_tensor import QuantizedTensor as QuantizedTensor
    from snugfit.quantization.quantized_tensor import quantize_tensor as quantize_tensor
    from snugfit.quantization.report import QuantizationReport as QuantizationReport
    from snugfit.runtime.optimizers.adam_8bit import AdamW8bit as AdamW8bit
    from snugfit.step.eval_step import EvalStep as EvalStep
    from snugfit.step.train_step import TrainStep as TrainStep
    from snugfit.summary.model_summary import ModelSummary as ModelSummary
    from snugfit.tasks.load import load as load
    from snugfit.training.results import TrainResult as TrainResult
    from snugfit.transfer.monitor import LayerMonitor as LayerMonitor
    from snugfit.transfer.statistics import LayerStatistics as LayerStatistics
    from snugfit.transfer.strategy import Strategy as Strategy
else:
    _MODULES = {
        "AdamW8bit": "runtime.optimizers.adam_8bit",
        "BudgetError": "errors",
        "Calibration": "quantization.calibration_methods",
        "CaptureError": "errors",
        "CheckpointError": "errors",
        "Checkpointer": "checkpoint.checkpointer",
        "ContractError": "errors",
        "EvalStep": "step.eval_step",
        "Graph": "graph.step_graph",
        "LayerMonitor": "transfer.monitor",
        "LayerStatistics": "transfer.statistics",
        "MemoryAnalysis": "planner.memory_analysis",
        "MemoryOptimizationConfig": "planner.config",
        "MemoryOptimizationReport": "planner.memory_optimizer",
        "MemoryOptimizer": "planner.memory_optimizer",
        "ModelSummary": "summary.model_summary",
        "NonFiniteError": "errors",
        "OptimizationError": "errors",
        "Plan": "planner.plan",
        "QuantizationReport": "quantization.report",
        "QuantizedTensor": "quantization.quantized_tensor",
        "SnugfitError": "errors",
        "SnugfitWarning": "errors",
        "StorageError": "errors",
        "Strategy": "transfer.strategy",
        "TrainResult": "training.results",
        "TrainStep": "step.train_step",
        "TrainableParameterContract": "checkpoint.contract",
        "WorkerError": "errors",
        "capture": "compiler.capture",
        "chat": "api.commands",
        "evaluate": "api.commands",
        "export": "api.commands",
        "load": "tasks.load",
        "plan": "api.commands",
        "predict": "api.commands",
        "quantize": "models.quantize",
        "quantize_tensor": "quantization.quantized_tensor",
        "set_budget": "integrations.set_budget",
        "train": "api.commands",
    }
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'snugfit' has no attribute {name!r}")
        return getattr(import_module(f"snugfit.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return list(__all__)
