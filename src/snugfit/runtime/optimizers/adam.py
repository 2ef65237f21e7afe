"""The update rule of Adam and AdamW."""

import torch
from torch.optim.adam import adam

from snugfit import private_torch
from snugfit.kernels import compiled_adam
from snugfit.runtime.optimizers.rule import Chunks, ParameterGroup, State, UpdateRule

_OPTIONS = ("lr", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize")


class AdamRule(UpdateRule):
    def state_names(self, group: ParameterGroup) -> list[str]:
        moments = ["exp_avg", "exp_avg_sq"]
        return [*moments, "max_exp_avg_sq"] if group["amsgrad"] else moments

    def temporaries(self, group: ParameterGroup, is_whole: bool) -> int:
        decays = bool(group["weight_decay"]) and not group["decoupled_weight_decay"]
        return 2 + decays + bool(group["maximize"])

    def is_fused(self, weight: torch.Tensor, group: ParameterGroup) -> bool:
        is_wide = weight.dtype in (torch.float32, torch.float64)
        return bool(group["fused"]) or (self.may_fuse and is_wide and weight.is_contiguous())

    can_batch = is_fused

    def update(
        self,
        weight: torch.Tensor,
        group: ParameterGroup,
        state: State,
        chunks: Chunks,
        is_first: bool,
    ) -> None:
        names = self.state_names(group)
        if is_first:
            place = weight.device if group["fused"] else "cpu"
            state["step"] = torch.zeros((), dtype=torch.float32, device=place)
            # PyTorch's own state has the count first, and a checkpoint's bytes follow that order.
            state.update({name: state.pop(name) for name in names})
        # Counted first, so that an update which fails part of the way shows.
        state["step"] += 1
        for chunk in chunks([state[name] for name in names]):
            is_plain = all(part.is_contiguous() for part in chunk[1:])
            if is_plain and self._is_compiled([weight, *chunk], group):
                compiled_adam.update(chunk, float(state["step"]), group)
                continue
            if (is_plain or group["fused"]) and self.is_fused(weight, group):
                private_torch.fused_adam([[part] for part in chunk], [state["step"]], group)
                continue
            adam(
                chunk[:1],
                chunk[-1:],
                chunk[1:2],
                chunk[2:3],
                chunk[3:-1],
                [state["step"] - 1],
                foreach=not chunk[0].is_cpu if group["foreach"] is None else group["foreach"],
                fused=False,
                has_complex=weight.is_complex(),
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                **{name: group[name] for name in _OPTIONS},
            )

    def update_batch(
        self,
        columns: list[list[torch.Tensor]],
        group: ParameterGroup,
        states: list[State],
        factor: torch.Tensor | None,
    ) -> None:
        private_torch.count_step([state["step"] for state in states])
        others = []
        for state, *tensors in zip(states, *columns, strict=True):
            if self._is_compiled(tensors, group):
                number = 1.0 if factor is None else float(factor)
                compiled_adam.update(tensors, float(state["step"]), group, number)
            else:
                others.append((state["step"], *tensors))
        if others:
            steps, *columns = map(list, zip(*others, strict=True))
            if factor is not None:
                private_torch.multiply_each(columns[-1], factor)
            private_torch.fused_adam(columns, steps, group)

    def _is_compiled(self, tensors: list[torch.Tensor], group: ParameterGroup) -> bool:
        """The whole weight comes first, so that all its chunks round alike."""
        return (
            self.may_fuse
            and compiled_adam.applies(tensors[0], group)
            and all(t.dtype is torch.float32 and t.is_cpu for t in tensors)
            and len({t.numel() for t in tensors[-4:]}) == 1
        )
