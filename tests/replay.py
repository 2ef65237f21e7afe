"""Runs a trace by the planner and the runtime alone, for what TrainStep does not yet ask of it."""

import torch
from oracle import SMALLEST, poison_arena

from snugfit.planner.pipeline import Planner
from snugfit.runtime.arena import shared_arena
from snugfit.runtime.memory_meter import MemoryMeter
from snugfit.runtime.program import Program, RuntimeContext
from snugfit.runtime.side_effects import SideEffects
from snugfit.tracing.gradient_sinks import with_accumulation
from snugfit.weights.scratch import ScratchFile, scratch_folder


def replay(traced, inputs, config=SMALLEST):
    """Adds to `.grad`, and returns the loss and the plan."""
    plan = Planner(with_accumulation(traced).graph, config).plan(config.limit, {})
    arena, meter = shared_arena(), MemoryMeter()
    arena.occupy(plan.arena_bytes)
    poison_arena()
    meter.start(2**60)
    effects = SideEffects([found.parameter for found in traced.gradients], meter)
    with torch.no_grad():
        spills = ScratchFile(scratch_folder(None), plan.spill_bytes + 1)
        program = Program(plan, RuntimeContext(traced.slots, arena, meter, effects, spills))
        program.run([*inputs, torch.ones((), dtype=torch.float64)])
    return effects.results[0], plan
