"""Counts the parameters and bytes of a model and of each layer, without reading any values."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import torch

from snugfit.argument_checks import require_module, require_optimizer
from snugfit.errors import UsageError
from snugfit.runtime.optimizers.updater import Updater, parameters_of
from snugfit.sizes import format_size
from snugfit.summary.dry_run import Activity, dry_run
from snugfit.summary.table import LayerSummary, format_table
from snugfit.weights.safetensors_io import stored_nbytes
from snugfit.weights.stored_weight import packed_of

_FLOAT32_BYTES = 4
_ADAM_MOMENTS = 2


@dataclass(frozen=True)
class ModelSummary:
    """A model's parameters and memory, which print as a table. A tied tensor counts once.

    Attributes:
        total_params: The trainable scalars.
        num_tensors: The trainable tensors.
        param_details: The name, shape and size of each trainable tensor.
        estimated_bytes: Four bytes for each trainable scalar.
        frozen_params: The frozen scalars.
        actual_bytes: All the parameters, as they are stored. A quantized one counts its codes.
        scale_bytes: The scales and zero points of quantized parameters.
        buffer_bytes: The buffers.
        gradient_bytes: A gradient for each trainable tensor.
        optimizer_bytes: The optimizer state, which is Adam's if no optimizer was given.
        activation_bytes: With a batch, what eager PyTorch keeps for the backward pass.
        multiply_adds: With a batch, the work of the forward pass's matmuls and convolutions.
        layers: Every module, the model itself first.

    Example:
        print(snugfit.ModelSummary.from_module(model, batch))
    """

    total_params: int
    num_tensors: int
    param_details: list[tuple[str, tuple[int, ...], int]] = field(repr=False)
    estimated_bytes: int
    frozen_params: int
    actual_bytes: int
    scale_bytes: int
    buffer_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int | None
    multiply_adds: int | None
    layers: list[LayerSummary] = field(repr=False)

    @classmethod
    def from_module(
        cls,
        model: torch.nn.Module,
        batch: Any = None,
        *,
        fn: Callable[[Any, Any], Any] | None = None,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> Self:
        """With a batch, `fn(model, batch)` runs on shapes alone, and changes nothing.

        By default a dict is the model's keyword arguments, and a tuple its positional ones.
        """
        require_module(model)
        if optimizer is not None:
            require_optimizer(optimizer)
        if lazy := [n for n, p in model.named_parameters() if torch.nn.parameter.is_lazy(p)]:
            raise UsageError(f"{lazy[0]} has no shape until the model has run. Run it once first.")
        layers = _layers(model, None if batch is None else dry_run(model, batch, fn))
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        whole, gradient_bytes = layers[0], sum(p.nbytes for p in trained.values())
        optimizer_bytes = _ADAM_MOMENTS * gradient_bytes
        if optimizer is not None:
            updated = (p for p in parameters_of(optimizer) if p.requires_grad)
            optimizer_bytes = sum(map(Updater(optimizer).state_bytes, updated))
        return cls(
            total_params=whole.trainable_params,
            num_tensors=len(trained),
            param_details=[(name, tuple(p.shape), p.numel()) for name, p in trained.items()],
            estimated_bytes=_FLOAT32_BYTES * whole.trainable_params,
            frozen_params=whole.frozen_params,
            actual_bytes=whole.actual_bytes,
            scale_bytes=sum(map(_scale_bytes, model.parameters())),
            buffer_bytes=sum(map(stored_nbytes, model.buffers())),
            gradient_bytes=gradient_bytes,
            optimizer_bytes=optimizer_bytes,
            activation_bytes=whole.activation_bytes,
            multiply_adds=whole.multiply_adds,
            layers=layers,
        )

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for `json.dumps`."""
        return asdict(self)

    def table(self, depth: int | None = None) -> str:
        """The tree down to `depth`, with equal blocks folded into one, and the totals."""
        everything = self.total_params + self.frozen_params
        scales = f", and {format_size(self.scale_bytes)} of scales" if self.scale_bytes else ""
        lines = [
            format_table(self.layers, depth),
            f"{everything:,} parameters in {format_size(self.actual_bytes)}, as stored{scales}. "
            f"{self.total_params:,} are trainable ({self.total_params / max(everything, 1):.2%}).",
        ]
        if self.total_params:
            added = {
                "gradients": self.gradient_bytes,
                "optimizer state": self.optimizer_bytes,
                "activations": self.activation_bytes,
            }
            listed = (f"{format_size(n)} of {what}" for what, n in added.items() if n is not None)
            lines.append(f"Without snugfit, training adds {', '.join(listed)}.")
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.table()


def _scale_bytes(tensor: torch.Tensor) -> int:
    if not (packed := packed_of(tensor)):
        return 0
    return packed.nbytes - packed.records.shape[0] * packed.packing.code_bytes


def _layers(model: torch.nn.Module, activities: dict[int, Activity] | None) -> list[LayerSummary]:
    owners: dict[int, str] = {}
    layers: list[LayerSummary] = []
    ran = activities is not None

    def visit(module: torch.nn.Module, name: str) -> LayerSummary:
        position, shared = len(layers), owners.get(id(module))
        owners.setdefault(id(module), name)
        own = [p for p in module.parameters(recurse=False) if id(p) not in owners]
        tied = (owners[id(p)] for p in module.parameters(recurse=False) if id(p) in owners)
        tied_to = next(tied, None) if shared is None else shared
        owners.update(dict.fromkeys(map(id, own), name))
        children = [
            visit(child, f"{name}.{key}".lstrip("."))
            for key, child in (module.named_children() if shared is None else ())
        ]
        trainable = sum(p.numel() for p in own if p.requires_grad)
        frozen = sum(p.numel() for p in own) - trainable
        nbytes = sum(stored_nbytes(p) - _scale_bytes(p) for p in own)
        activity = (activities or {}).get(id(module), Activity()) if shared is None else Activity()

        def total(field: str, own_part: int) -> int:
            return own_part + sum(getattr(child, field) for child in children)

        layer = LayerSummary(
            name=name,
            kind=type(module).__name__,
            trainable_params=total("trainable_params", trainable),
            frozen_params=total("frozen_params", frozen),
            actual_bytes=total("actual_bytes", nbytes),
            bits=next((packed.packing.bits for p in own if (packed := packed_of(p))), None),
            tied_to=tied_to,
            calls=activity.calls if ran else None,
            output_shape=activity.output_shape,
            activation_bytes=total("activation_bytes", activity.activation_bytes) if ran else None,
            multiply_adds=total("multiply_adds", activity.multiply_adds) if ran else None,
        )
        layers.insert(position, layer)
        return layer

    visit(model, "")
    return layers
