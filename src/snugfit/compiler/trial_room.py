"""The room that the trials of eager code have, before any plan has paged the weights."""

from collections.abc import Iterator

import torch

from snugfit.compiler import pipeline
from snugfit.compiler.budget import NEXT_RUN_BYTES
from snugfit.compiler.context import StepContext
from snugfit.eager.memory_limit import MemoryLimit, Shortage
from snugfit.eager.rollback import is_plain
from snugfit.errors import BudgetError
from snugfit.graph.values import Role
from snugfit.runtime.optimizers.updater import parameters_of
from snugfit.runtime.persistent_tensors import PersistentTensor, Places
from snugfit.sizes import MIB, format_size, round_up
from snugfit.weights.storage import FileBytes, plain_bytes
from snugfit.weights.stored_weight import StoredWeight

_LEAST_PAGED_BYTES = MIB


def limit_for(model: torch.nn.Module, context: StepContext) -> MemoryLimit:
    """A budget that no paging could meet is not kept, so that its refusal can be precise."""
    budget_bytes = context.budget_bytes()
    excess_bytes = context.device.held_bytes() - budget_bytes
    if excess_bytes > 0:
        pageable_bytes = context.pager.resident_bytes(_pageable(model, context), mapped=True)
        if excess_bytes >= pageable_bytes:
            budget_bytes = context.available_budget()
    return MemoryLimit(context.device, budget_bytes)


def page_out(model: torch.nn.Module, context: StepContext) -> bool:
    """Pages all the large weights and their optimizer state. Returns whether any was in memory."""
    items = dict(enumerate(_pageable(model, context)))
    if has_any := bool(context.pager.resident_bytes(items.values(), mapped=False)):
        context.pager.settle(items, Places(items.keys()))
    return has_any


def refusal(shortage: Shortage, context: StepContext) -> BudgetError:
    """Names a budget with room for the trials, and for the smallest plan around their code."""
    if shortage.trace is None:
        return shortage.refusal()
    lowered = pipeline.run_passes(pipeline.CompileRequest(shortage.trace, False, {}), context)
    fitter = pipeline.time_kernels(lowered)
    smallest = lowered.planner.closest_plan("min", fitter.costs, 0)
    planned_bytes = fitter.minimum_bytes(smallest, fitter.footprint(smallest))
    minimum = max(planned_bytes, round_up(shortage.total_bytes + NEXT_RUN_BYTES, MIB))
    return BudgetError(
        f"A budget of {format_size(shortage.budget_bytes)} is too small: this job needs at least "
        f"{format_size(minimum)}. The code that runs eagerly has its peak in {shortage.kind}, "
        f"which takes {format_size(shortage.call_bytes)}.",
        minimum,
        f'Try budget="{minimum // MIB}MiB", or a smaller batch.',
    )


def _pageable(model: torch.nn.Module, context: StepContext) -> Iterator[PersistentTensor]:
    if not (context.device.is_host and context.options.config.page and context.pager.space_bytes()):
        return
    updater, items = context.updater, []
    for weight in {w.untyped_storage(): w for w in model.parameters() if is_plain(w)}.values():
        role = Role.TRAINABLE if weight.requires_grad else Role.FROZEN
        items.append(PersistentTensor(role, weight, weight.nbytes))
    for weight in model.parameters():
        stored = plain_bytes(weight.weight.stored) if isinstance(weight, StoredWeight) else None
        if isinstance(stored, FileBytes):
            items.append(PersistentTensor(Role.FROZEN, stored, stored.nbytes))
    if updater and not updater.obstacle:
        owners = filter(updater.state_tensors, parameters_of(updater.optimizer))
        items += [PersistentTensor(Role.OPTIMIZER_STATE, p, updater.state_bytes(p)) for p in owners]
    yield from (item for item in items if item.nbytes >= _LEAST_PAGED_BYTES and item.can_move)
