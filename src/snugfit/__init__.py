"""Fine-tune any PyTorch or Hugging Face model inside the memory that you name.

The names below are the whole public interface. They are imported on first use, so that the
command can answer `--help` without loading PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from snugfit.version import VERSION

if TYPE_CHECKING:
    from snugfit.checkpoint.checkpointer import Checkpointer
    from snugfit.checkpoint.contract import TrainableParameterContract
    from snugfit.compiler.capture import capture
    from snugfit.errors import (
        BudgetError,
        CaptureError,
        CheckpointError,
        ContractError,
        NonFiniteError,
        OptimizationError,
        SnugfitError,
        SnugfitWarning,
        StorageError,
        WorkerError,
    )
    from snugfit.graph.step_graph import Graph
    from snugfit.integrations.set_budget import set_budget
    from snugfit.models.quantize import quantize
    from snugfit.planner.analysis import MemoryAnalysis
    from snugfit.planner.config import MemoryOptimizationConfig
    from snugfit.planner.memory_optimizer import MemoryOptimizationReport, MemoryOptimizer
    from snugfit.planner.plan import Plan
    from snugfit.quantization.calibration import Calibration
    from snugfit.quantization.quantized_tensor import QuantizedTensor, quantize_tensor
    from snugfit.quantization.report import QuantizationReport
    from snugfit.step.eval_step import EvalStep
    from snugfit.step.train_step import TrainStep
    from snugfit.summary.model_summary import ModelSummary
    from snugfit.tasks.load import load
    from snugfit.transfer.monitor import LayerMonitor
    from snugfit.transfer.statistics import LayerStatistics
    from snugfit.transfer.strategy import Strategy

__version__ = VERSION

__all__ = [
    "BudgetError",
    "Calibration",
    "CaptureError",
    "CheckpointError",
    "Checkpointer",
    "ContractError",
    "EvalStep",
    "Graph",
    "LayerMonitor",
    "LayerStatistics",
    "MemoryAnalysis",
    "MemoryOptimizationConfig",
    "MemoryOptimizationReport",
    "MemoryOptimizer",
    "ModelSummary",
    "NonFiniteError",
    "OptimizationError",
    "Plan",
    "QuantizationReport",
    "QuantizedTensor",
    "SnugfitError",
    "SnugfitWarning",
    "StorageError",
    "Strategy",
    "TrainStep",
    "TrainableParameterContract",
    "WorkerError",
    "capture",
    "load",
    "quantize",
    "quantize_tensor",
    "set_budget",
]

_MODULES = {
    "Calibration": "quantization.calibration",
    "Checkpointer": "checkpoint.checkpointer",
    "EvalStep": "step.eval_step",
    "Graph": "graph.step_graph",
    "LayerMonitor": "transfer.monitor",
    "LayerStatistics": "transfer.statistics",
    "MemoryAnalysis": "planner.analysis",
    "MemoryOptimizationConfig": "planner.config",
    "MemoryOptimizationReport": "planner.memory_optimizer",
    "MemoryOptimizer": "planner.memory_optimizer",
    "ModelSummary": "summary.model_summary",
    "Plan": "planner.plan",
    "QuantizationReport": "quantization.report",
    "QuantizedTensor": "quantization.quantized_tensor",
    "Strategy": "transfer.strategy",
    "TrainStep": "step.train_step",
    "TrainableParameterContract": "checkpoint.contract",
    "capture": "compiler.capture",
    "load": "tasks.load",
    "quantize": "models.quantize",
    "quantize_tensor": "quantization.quantized_tensor",
    "set_budget": "integrations.set_budget",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'snugfit' has no attribute {name!r}")
    return getattr(import_module(f"snugfit.{_MODULES.get(name, 'errors')}"), name)


def __dir__() -> list[str]:
    return list(__all__)
