"""Applies an optimizer's update to the weights, one at a time or in batches."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch

from snugfit import private_torch
from snugfit.errors import NonFiniteError, UsageError
from snugfit.runtime.chunking import piece_count
from snugfit.runtime.optimizers.adafactor import AdafactorRule
from snugfit.runtime.optimizers.adam import AdamRule
from snugfit.runtime.optimizers.adam_8bit import Adam8bitRule, AdamW8bit
from snugfit.runtime.optimizers.chunks import UpdateObserver, WeightChunks
from snugfit.runtime.optimizers.loss_scaling import LossScale
from snugfit.runtime.optimizers.muon import MuonRule, MuonWithAdamW
from snugfit.runtime.optimizers.rule import ParameterGroup, UpdateRule
from snugfit.runtime.optimizers.several import SeveralOptimizers
from snugfit.runtime.optimizers.sgd import SgdRule
from snugfit.runtime.optimizers.state_size import bytes_held, state_bytes_of, tensors_of
from snugfit.weights.scratch import has_mappings, locate

# An unknown optimizer is taken to make this many temporary copies of the weight that it is on.
_UNKNOWN_TEMPORARIES = 4
_LINE_SEARCH_VECTORS = 12

RULES: dict[type[torch.optim.Optimizer], type[UpdateRule]] = {
    torch.optim.SGD: SgdRule,
    torch.optim.Adam: AdamRule,
    torch.optim.AdamW: AdamRule,
    AdamW8bit: Adam8bitRule,
    torch.optim.Adafactor: AdafactorRule,
    torch.optim.Muon: MuonRule,
}
"""Any other optimizer takes its ordinary step, after the backward pass."""

Gradients = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""Parameters, each with its gradient."""


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _kinds_of(optimizer: torch.optim.Optimizer) -> list[type[torch.optim.Optimizer]]:
    """The class whose rule each group follows."""
    if isinstance(optimizer, SeveralOptimizers):
        return [kind for member in optimizer.members for kind in _kinds_of(member)]
    if type(optimizer) is MuonWithAdamW:
        return optimizer.kinds_of(optimizer.param_groups)
    return [type(optimizer)] * len(optimizer.param_groups)


def why_not_early(optimizer: torch.optim.Optimizer) -> str | None:
    """Why the optimizer must take its ordinary step after the backward pass, if it must."""
    for member in optimizer.members if isinstance(optimizer, SeveralOptimizers) else ():
        if reason := why_not_early(member):
            return reason
    if not RULES.keys() >= {*_kinds_of(optimizer)}:
        *others, last = (kind.__name__ for kind in RULES)
        return f"{type(optimizer).__name__} is not {', '.join(others)} or {last}"
    if private_torch.has_custom_step(optimizer):
        return "The optimizer's step is hooked or replaced"
    if len(set(parameters := parameters_of(optimizer))) < len(parameters):
        return "The optimizer lists a parameter twice"
    if any(g.get("differentiable") or g.get("capturable") for g in optimizer.param_groups):
        return "The optimizer is differentiable or capturable"
    return None


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its step takes the loss and the gradients itself, as often as it likes."""
    if isinstance(optimizer, SeveralOptimizers) and any(map(needs_closure, optimizer.members)):
        raise UsageError("An optimizer that needs a closure, as LBFGS does, must be the only one.")
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _part_bytes(parameter: torch.Tensor, unit: int) -> int:
    return min(parameter.numel(), piece_count(parameter, unit)) * parameter.itemsize


class Updater:
    """Updates weights by the optimizer's rule, with its own state and its current groups.

    Args:
        fuse: Lets the rule use a fused kernel, which needs no scratch. It agrees to rounding.
        in_pieces: Updates a weight in chunks if it is paged or needs scratch. That too agrees
            only to rounding.
        owns: Among workers, this one keeps state only for the parameters that it owns.
        scale: Gradients come multiplied by it. If one has overflowed, nothing is updated.

    Attributes:
        reserved: Zeros in a scratch file, for the state that a parameter does not have yet.
        obstacle: Why the optimizer must take its ordinary step instead, if it must.
        begun_count: Rises as soon as an update may have changed any weight.
        gradient_norm: That of the last gradients to be clipped, from before they were.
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
        self.optimizer, self.in_pieces, self.scale = optimizer, in_pieces, scale
        self._owns, self._observer = owns, observer
        self.reserved: dict[int, list[torch.Tensor]] = {}
        self.needs_closure = needs_closure(optimizer)
        self._fuse, self.begun_count = fuse, 0
        self.gradient_norm: float | None = None
        self._group_rules: list[UpdateRule] = []
        self._rules: dict[int, UpdateRule] = {}
        self._groups: dict[int, ParameterGroup] = {}
        self._measured_state: dict[int, int] = {}
        self.obstacle: str | None = None
        self.refresh()

    def refresh(self) -> None:
        """Follow the optimizer: loading a state dict replaces its groups."""
        self._groups = {id(p): g for g in self.optimizer.param_groups for p in g["params"]}
        self.obstacle = why_not_early(self.optimizer)
        kinds = [] if self.obstacle else _kinds_of(self.optimizer)
        self._group_rules = [RULES[kind](may_fuse=self._fuse) for kind in kinds]
        pairs = zip(self.optimizer.param_groups, self._group_rules, strict=False)
        self._rules = {id(p): rule for group, rule in pairs for p in group["params"]}

    def fingerprint(self) -> tuple[object, ...]:
        """Changes when a plan made for the optimizer might no longer fit it."""
        flags = ("momentum", "amsgrad", "maximize", "weight_decay", "nesterov", "fused", "foreach")
        groups = [
            (*(bool(group.get(flag)) for flag in flags), self.obstacle or self._rule_needs(number))
            for number, group in enumerate(self.optimizer.param_groups)
        ]
        owned = self._owns and tuple(map(self._owns, parameters_of(self.optimizer)))
        return (tuple(self._groups), self.obstacle, owned, *groups)

    def _rule_needs(self, number: int) -> tuple[int, int]:
        group, rule = self.optimizer.param_groups[number], self._group_rules[number]
        return len(rule.state_names(group)), rule.temporaries(group, is_whole=True)

    def state_like(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        """Meta tensors like a weight's state. There are none for an ordinary step's."""
        rule = self._rules.get(id(parameter))
        return rule.state_like(parameter, self._groups[id(parameter)]) if rule else {}

    def flops(self, parameter: torch.Tensor) -> int:
        rule = self._rules.get(id(parameter))
        return rule.flops(parameter, self._groups[id(parameter)]) if rule else 0

    def state_bytes(self, parameter: torch.Tensor) -> int:
        """The state that the optimizer keeps for a weight once it has taken a step."""
        if id(parameter) not in self._groups or (self._owns and not self._owns(parameter)):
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
        return bytes_held(self.state_like(parameter))

    def state_tensors(self, parameter: torch.Tensor) -> list[torch.Tensor]:
        """A weight's optimizer state. Adam's count of steps is too small to count, or to page."""
        state = self.optimizer.state.get(parameter, {})
        return tensors_of([part for name, part in state.items() if self.obstacle or name != "step"])

    def missing_bytes(self, parameters: Iterable[torch.Tensor]) -> int:
        """The memory that the first update of these parameters will add."""
        fresh = (p for p in parameters if not self.optimizer.state.get(p))
        return sum(self.state_bytes(p) for p in fresh if id(p) not in self.reserved)

    def scratch_bytes(self, parameter: torch.Tensor) -> int:
        """An observer adds a copy of what is being updated, and a chunk to work in."""
        if id(parameter) not in self._groups:
            return 0
        observed_bytes = _part_bytes(parameter, 1) + self._chunk_bytes(parameter)
        return self._own_scratch_bytes(parameter) + (observed_bytes if self._observer else 0)

    def _own_scratch_bytes(self, parameter: torch.Tensor) -> int:
        group = self._groups[id(parameter)]
        if self.obstacle:
            is_default = group.get("foreach", False) is None and not parameter.is_cpu
            together = group["params"] if group.get("foreach") or is_default else [parameter]
            return _UNKNOWN_TEMPORARIES * sum(member.nbytes for member in together)
        if (rule := self._rules[id(parameter)]).is_fused(parameter, group):
            return 0
        is_cut = self.in_pieces and parameter.is_contiguous()
        count = rule.temporaries(group, is_whole=not is_cut) + is_cut
        # A plan allows only for staging pieces of the usual size.
        if self.in_pieces and rule.chunk_unit(parameter) > piece_count(parameter):
            count += len(rule.state_names(group)) + 2
        likes = self.state_like(parameter)
        small = [like for name, like in likes.items() if name not in rule.state_names(group)]
        return count * self._chunk_bytes(parameter) + 2 * bytes_held(small)

    def _chunk_bytes(self, parameter: torch.Tensor) -> int:
        if not (self.in_pieces and parameter.is_contiguous()):
            return parameter.nbytes
        rule = self._rules.get(id(parameter))
        return _part_bytes(parameter, rule.chunk_unit(parameter) if rule else 1)

    def update(
        self,
        gradients: Gradients,
        factor: torch.Tensor | None,
        make_room: Callable[[int], None],
        scratch_bytes: int = 0,
    ) -> None:
        """Every planned update comes here. The gradients are multiplied by `factor`, and spoilt.

        Weights that the rule can take as they are go in one call, with the same bits. Before each
        other, `make_room` is asked for `scratch_bytes`, and for any state that is still to be made.
        """
        if self.skips():
            return
        self.begun_count += 1
        batches: dict[object, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        singles = []
        for parameter, gradient in gradients:
            if len(gradients) > 1 and self._can_batch(parameter, gradient):
                key = (id(self._groups[id(parameter)]), parameter.dtype)
                batches.setdefault(key, []).append((parameter, gradient))
            else:
                singles.append((parameter, gradient))
        for batch in batches.values():
            self._update_batch(batch, factor)
        for parameter, gradient in singles:
            if missing_bytes := self.missing_bytes([parameter]):
                make_room(max(missing_bytes + self.scratch_bytes(parameter), scratch_bytes))
            elif scratch_bytes:
                make_room(scratch_bytes)
            self._update_one(parameter, gradient, factor, make_room)
        if gradients:
            self._mark_stepped()

    def _mark_stepped(self) -> None:
        for optimizer in (self.optimizer, *getattr(self.optimizer, "members", ())):
            private_torch.mark_stepped(optimizer)

    def skips(self) -> bool:
        """Whether this update is left out. To a scheduler it counts all the same."""
        if is_skipped := self.scale is not None and self.scale.has_overflowed:
            self._mark_stepped()
        return is_skipped

    def clip_factor(self, norms: Sequence[torch.Tensor], clip_norm: float) -> torch.Tensor:
        """What `clip_grad_norm_` would multiply gradients with these norms by, once unscaled."""
        # PyTorch's function would first take each number's norm, in an order that depends on type.
        is_uniform = len({(norm.dtype, norm.device) for norm in norms}) == 1
        norm = torch.stack([*norms]).norm() if is_uniform else torch.nn.utils.get_total_norm(norms)
        is_finite = math.isfinite(found := norm.item())
        if scale := self.scale:
            scale.has_overflowed, found = not is_finite, found / scale.value
            norm = norm / scale.value if is_finite else torch.zeros_like(norm)
        elif not is_finite:
            raise NonFiniteError(
                f"The gradients' norm is {found}",
                "they cannot be clipped, and no weight was changed. Lower the learning rate, or "
                "look for a square root or a division at zero.",
            )
        self.gradient_norm = found if is_finite else None
        return torch.clamp(clip_norm / (norm + 1e-6), max=1.0)

    def unscale(self, gradient: torch.Tensor) -> None:
        if self.scale:
            gradient.mul_(1 / self.scale.value)

    def _can_batch(self, parameter: torch.Tensor, gradient: torch.Tensor) -> bool:
        state = self.optimizer.state.get(parameter)
        if not state or (self._observer and self._observer.is_sampling):
            return False
        if not self._rules[id(parameter)].can_batch(parameter, self._groups[id(parameter)]):
            return False
        tensors = (parameter, gradient, *state.values())
        is_paged = has_mappings() and any(map(locate, tensors))
        return not is_paged and all(map(torch.Tensor.is_contiguous, tensors))

    def _update_batch(self, batch: Gradients, factor: torch.Tensor | None) -> None:
        weights, gradients = map(list, zip(*batch, strict=True))
        group, states = self._groups[id(weights[0])], [self.optimizer.state[w] for w in weights]
        rule = self._rules[id(weights[0])]
        moments = ([state[name] for state in states] for name in rule.state_names(group))
        if self.scale:
            private_torch.multiply_each(gradients, 1 / self.scale.value)
        rule.update_batch([weights, *moments, gradients], group, states, factor)
        torch.autograd.graph.increment_version(weights)

    def _update_one(
        self,
        parameter: torch.Tensor,
        gradient: torch.Tensor,
        factor: torch.Tensor | None,
        make_room: Callable[[int], None],
    ) -> None:
        group, rule = self._groups[id(parameter)], self._rules[id(parameter)]
        chunks = WeightChunks(
            parameter,
            gradient,
            in_pieces=self.in_pieces,
            unit=rule.chunk_unit(parameter),
            is_fused=rule.is_fused(parameter, group),
            unscaling=1 / self.scale.value if self.scale else None,
            factor=factor,
            observer=self._observer if self._observer and self._observer.is_sampling else None,
        )
        if self.in_pieces and not chunks.is_fused and parameter.numel() > piece_count(parameter):
            chunks = replace(
                chunks, make_room=partial(make_room, self._own_scratch_bytes(parameter))
            )
        likes = self.state_like(parameter)
        state = self.optimizer.state[parameter] if likes else {}
        if is_first := bool(likes) and state.get(next(iter(likes))) is None:
            zeros = self.reserved.pop(id(parameter), [])[: len(likes)]
            lacking = list(likes.values())[len(zeros) :]
            zeros += [torch.zeros_like(like, device=parameter.device) for like in lacking]
            state.update(zip(likes, zeros, strict=True))
        rule.update(parameter, group, state, chunks, is_first)
        # A weight in a file is changed behind PyTorch's back.
        torch.autograd.graph.increment_version(parameter)
