"""Updates one weight at a time, with the optimizer's own state and its settings of the moment."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from snugfit import private_torch
from snugfit.runtime.chunking import piece_bytes, staged
from snugfit.runtime.optimizers.loss_scaling import LossScale
from snugfit.runtime.optimizers.state_size import bytes_held, state_bytes_of, tensors_of
from snugfit.weights.scratch import has_mappings, locate

# An unknown optimizer is taken to make this many temporary copies of the weight that it is on.
_UNKNOWN_TEMPORARIES = 4
_LINE_SEARCH_VECTORS = 12

# Given the state, yields matching parts of the weight, the state and the gradient.
_Parts = Callable[[list[torch.Tensor]], Iterator[list[torch.Tensor]]]


class UpdateObserver(Protocol):
    """In a step that it is sampling, it is shown each part of each gradient and weight."""

    @property
    def is_sampling(self) -> bool: ...

    def see_gradient(self, parameter: torch.Tensor, part: torch.Tensor) -> None: ...

    def see_change(
        self, parameter: torch.Tensor, before: torch.Tensor, after: torch.Tensor
    ) -> None: ...


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def why_not_early(optimizer: torch.optim.Optimizer) -> str | None:
    """Why the optimizer must take its ordinary step after the backward pass, if it must."""
    if type(optimizer) not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
        return f"{type(optimizer).__name__} is not SGD, Adam or AdamW"
    if private_torch.has_custom_step(optimizer):
        return "The optimizer's step is hooked or replaced"
    if len(set(parameters := parameters_of(optimizer))) < len(parameters):
        return "The optimizer lists a parameter twice"
    if any(g["differentiable"] or g.get("capturable") for g in optimizer.param_groups):
        return "The optimizer is differentiable or capturable"
    return None


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its step takes the loss and the gradients itself, as often as it likes."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _moment_names(group: dict[str, Any]) -> list[str]:
    return ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]


class Updater:
    """With `fuse`, Adam runs as one kernel that needs no scratch. With `in_pieces`, a weight that
    is paged or needs scratch is updated a piece at a time. Both agree to rounding.

    `reserved` has zeros in a scratch file, for the state that a parameter does not have yet.
    Among workers, this one keeps state only for the parameters that it `owns`. Gradients come
    multiplied by the `scale`, and if one has overflowed, nothing is updated.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        fuse: bool = False,
        in_pieces: bool = False,
        observer: UpdateObserver | None = None,
        owns: Callable[[torch.Tensor], bool] | None = None,
        scale: LossScale | None = None,
    ) -> None:
        self._owns, self.scale = owns, scale
        self.optimizer, self.in_pieces, self._observer = optimizer, in_pieces, observer
        self.reserved: dict[int, list[torch.Tensor]] = {}
        self._fuse, self.needs_closure = fuse, needs_closure(optimizer)
        self._is_adam = isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW)
        self._groups: dict[int, dict[str, Any]] = {}
        self._measured_state: dict[int, int] = {}
        self.obstacle: str | None = None
        self.refresh()

    def refresh(self) -> None:
        """Follow the optimizer: loading a state dict replaces its groups."""
        self._groups = {id(p): g for g in self.optimizer.param_groups for p in g["params"]}
        self.obstacle = why_not_early(self.optimizer)

    def fingerprint(self) -> tuple[object, ...]:
        """Changes when a plan made for the optimizer might no longer fit it."""
        flags = ("momentum", "amsgrad", "maximize", "weight_decay", "nesterov", "fused", "foreach")
        groups = (tuple(bool(g.get(flag)) for flag in flags) for g in self.optimizer.param_groups)
        owned = self._owns and tuple(map(self._owns, parameters_of(self.optimizer)))
        return (tuple(self._groups), self.obstacle, owned, *groups)

    def state_bytes(self, parameter: torch.Tensor) -> int:
        """The state that the optimizer keeps for a weight once it has taken a step."""
        if self._owns and not self._owns(parameter):
            return 0
        if self.needs_closure:
            # L-BFGS keeps two vectors for each step that it remembers.
            history = int(self._groups[id(parameter)].get("history_size", 0))
            return (2 * history + _LINE_SEARCH_VECTORS) * parameter.nbytes
        if self.obstacle:
            if id(parameter) not in self._measured_state:
                self._measured_state = state_bytes_of(self.optimizer)
            return max(
                self._measured_state[id(parameter)], bytes_held(self.state_tensors(parameter))
            )
        group = self._groups[id(parameter)]
        copies = 2 + group["amsgrad"] if self._is_adam else bool(group["momentum"])
        return int(copies * parameter.nbytes)

    def state_tensors(self, parameter: torch.Tensor) -> list[torch.Tensor]:
        """The state that it has now. Adam's count of steps is too small to count, or to page."""
        state = self.optimizer.state.get(parameter, {})
        return tensors_of([part for name, part in state.items() if self.obstacle or name != "step"])

    def missing_bytes(self, parameters: Iterable[torch.Tensor]) -> int:
        """The memory that their first update will add."""
        fresh = (p for p in parameters if not self.optimizer.state.get(p))
        return sum(self.state_bytes(p) for p in fresh if id(p) not in self.reserved)

    def scratch_bytes(self, parameter: torch.Tensor) -> int:
        """A watcher adds a copy of what is being updated, and a piece to work in."""
        is_cut = self.in_pieces and parameter.is_contiguous()
        part_bytes = min(parameter.nbytes, piece_bytes(parameter))
        watched_bytes = part_bytes + (part_bytes if is_cut else parameter.nbytes)
        return self._own_scratch_bytes(parameter) + (watched_bytes if self._observer else 0)

    def _own_scratch_bytes(self, parameter: torch.Tensor) -> int:
        group = self._groups[id(parameter)]
        if self.obstacle:
            is_default = group.get("foreach", False) is None and not parameter.is_cpu
            together = group["params"] if group.get("foreach") or is_default else [parameter]
            return _UNKNOWN_TEMPORARIES * sum(member.nbytes for member in together)
        if self._is_fused(parameter, group):
            return 0
        decays = bool(group["weight_decay"]) and not group.get("decoupled_weight_decay")
        copies = decays + group["maximize"] + (2 if self._is_adam else group["nesterov"])
        if self.in_pieces and parameter.is_contiguous():
            return int((copies + 1) * min(parameter.nbytes, piece_bytes(parameter)))
        # SGD makes its first momentum in memory, even if it is then paged.
        return int((copies + bool(group.get("momentum"))) * parameter.nbytes)

    def update(
        self,
        parameter: torch.Tensor,
        gradient: torch.Tensor,
        factor: torch.Tensor | None,
        make_room: Callable[[int], None],
    ) -> None:
        """The gradient is multiplied by `factor`, and is of no use afterwards."""
        if self.skips():
            return
        group = self._groups[id(parameter)]
        if missing_bytes := self.missing_bytes([parameter]):
            make_room(missing_bytes + self.scratch_bytes(parameter))
        observer = self._observer if self._observer and self._observer.is_sampling else None

        def parts(state: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
            changed = [parameter, *state]
            # The fused kernel gives the same bits in pieces, and is quicker without them.
            is_whole = self._is_fused(parameter, group) and observer is None
            in_pieces = self.in_pieces and (not is_whole or any(map(locate, (*changed, gradient))))
            for found in staged(changed, [gradient], in_pieces):
                self.unscale(found[-1])
                if observer:
                    observer.see_gradient(parameter, found[-1])
                    before = found[0].clone()
                if factor is not None:
                    found[-1].mul_(factor)
                yield found
                if observer:
                    observer.see_change(parameter, before, found[0])

        (self._adam if self._is_adam else self._sgd)(parameter, parts, group)
        # A weight in a file is changed behind PyTorch's back.
        torch.autograd.graph.increment_version(parameter)
        private_torch.mark_stepped(self.optimizer)

    def skips(self) -> bool:
        """Whether this update is left out. To a scheduler it counts all the same."""
        if is_skipped := self.scale is not None and self.scale.has_overflowed:
            private_torch.mark_stepped(self.optimizer)
        return is_skipped

    def unscale(self, gradient: torch.Tensor) -> None:
        if self.scale:
            gradient.mul_(1 / self.scale.value)

    def _takes_whole(self, parameter: torch.Tensor, gradient: torch.Tensor) -> bool:
        """Whether the fused kernel can take these just as they are."""
        if not self._is_adam or (self._observer and self._observer.is_sampling):
            return False
        state = self.optimizer.state.get(parameter)
        if not (state and self._is_fused(parameter, self._groups[id(parameter)])):
            return False
        tensors = (parameter, gradient, *state.values())
        is_paged = has_mappings() and any(map(locate, tensors))
        return not is_paged and all(map(torch.Tensor.is_contiguous, tensors))

    def update_together(
        self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]], factor: torch.Tensor | None
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The same bits as `update` gives, in one call for each group and type.

        Returns the parameters and gradients that it could not take, and which are left to `update`.
        """
        if self.skips():
            return []
        batches: dict[object, list[list[torch.Tensor]]] = {}
        left = []
        for parameter, gradient in pairs:
            if not self._takes_whole(parameter, gradient):
                left.append((parameter, gradient))
                continue
            group, state = self._groups[id(parameter)], self.optimizer.state[parameter]
            row = [parameter, *map(state.get, _moment_names(group)), gradient, state["step"]]
            batches.setdefault((id(group), parameter.dtype), []).append(row)
        for rows in batches.values():
            *columns, steps = map(list, zip(*rows, strict=True))
            if self.scale:
                private_torch.multiply_each(columns[-1], 1 / self.scale.value)
            if factor is not None:
                private_torch.multiply_each(columns[-1], factor)
            private_torch.count_step(steps)
            private_torch.fused_adam(columns, steps, self._groups[id(rows[0][0])])
            torch.autograd.graph.increment_version(columns[0])
            private_torch.mark_stepped(self.optimizer)
        return left

    def _zeros(self, parameter: torch.Tensor, count: int) -> list[torch.Tensor]:
        reserved = self.reserved.pop(id(parameter), [])[:count]
        return reserved + [torch.zeros_like(parameter) for _ in range(count - len(reserved))]

    def _is_fused(self, parameter: torch.Tensor, group: dict[str, Any]) -> bool:
        return bool(group["fused"]) or (
            self._fuse
            and self._is_adam
            and parameter.dtype in (torch.float32, torch.float64)
            and parameter.is_contiguous()
        )

    def _adam(self, parameter: torch.Tensor, parts: _Parts, group: dict[str, Any]) -> None:
        state = self.optimizer.state[parameter]
        names = _moment_names(group)
        if not state:
            place = parameter.device if group["fused"] else "cpu"
            state["step"] = torch.zeros((), dtype=torch.float32, device=place)
            state.update(zip(names, self._zeros(parameter, len(names)), strict=True))
        # Counted first, so that an update which fails part of the way shows.
        state["step"] += 1
        for found in parts([state[name] for name in names]):
            weight, *moments, gradient = found
            if self._is_fused(parameter, group) and (
                group["fused"] or all(t.is_contiguous() for t in (gradient, *moments))
            ):
                private_torch.fused_adam([[part] for part in found], [state["step"]], group)
                continue
            adam(
                [weight],
                [gradient],
                moments[:1],
                moments[1:2],
                moments[2:],
                [state["step"] - 1],
                foreach=not weight.is_cpu if group["foreach"] is None else group["foreach"],
                fused=False,
                has_complex=parameter.is_complex(),
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                **{name: group[name] for name in _ADAM_SETTINGS},
            )

    def _sgd(self, parameter: torch.Tensor, parts: _Parts, group: dict[str, Any]) -> None:
        state = self.optimizer.state[parameter] if group["momentum"] else {}
        is_first = bool(group["momentum"]) and state.get("momentum_buffer") is None
        if is_first:
            (state["momentum_buffer"],) = self._zeros(parameter, 1)
        for weight, *momentum, gradient in parts([state["momentum_buffer"]] if state else []):
            buffers: list[Any] = [None] if is_first else momentum
            sgd([weight], [gradient], buffers, **{name: group[name] for name in _SGD_SETTINGS})
            if is_first:
                momentum[0].copy_(buffers.pop())


_ADAM_SETTINGS = ("lr", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize")
_SGD_SETTINGS = (
    *("lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize"),
    *("foreach", "fused"),
)
