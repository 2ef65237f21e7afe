"""A job large enough for its budget to matter. Usage: budget_job.py JOB BUDGET [BUDGET...]"""

import json
import sys
import warnings
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import snugfit

sys.path.insert(0, str(Path(__file__).parents[1]))
import tiny
from oracle import squared

warnings.simplefilter("error", snugfit.SnugfitWarning)
job, *budgets = sys.argv[1:]
options, optimizer = {"loss_fn": squared}, torch.optim.AdamW
if job.startswith("convolutions"):
    stages = [(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(4)]
    model = nn.Sequential(nn.Conv2d(3, 32, 1), *(layer for stage in stages for layer in stage))
    batches = tiny.noise(16, 3, 96, 96)
elif job == "eager":
    warnings.filterwarnings("ignore", ".*runs eagerly")
    net = nn.Sequential(tiny.blocks(4, 512), nn.Linear(512, 8))
    widened = tiny.eagerly(lambda m, x: F.interpolate(m.net(x), scale_factor=8192).tanh().sum(-1))
    model = tiny.Function(widened, net=net)
    batches = tiny.noise(2, 200, 512)
elif job == "optimizers":
    sizes = [(40_000, 512), (512, 3072), (3072, 4096)]
    model = nn.Sequential(nn.Embedding(*sizes[0]), *(nn.Linear(*size, False) for size in sizes[1:]))
    batches, options["clip_norm"] = [torch.randint(40_000, (64,))], 1.0

    def optimizer(weights, lr):
        kinds = (torch.optim.Adafactor, partial(torch.optim.Muon, ns_steps=1), snugfit.AdamW8bit)
        return [kind([weight], lr) for kind, weight in zip(kinds, weights, strict=True)]
else:
    model, batches = tiny.language_model(8000, 128, 8), tiny.word_batches(2, (4, 512), 8000)
    options = {"loss_fn": tiny.next_word_loss, "clip_norm": 1.0}
    optimizer = torch.optim.RMSprop if "accumulating" in job else optimizer
optimizer = optimizer(model.parameters(), lr=1e-4)

for budget in budgets:
    step = snugfit.TrainStep(model, optimizer, budget=budget, exact="exact" in job, **options)
    try:
        plan = step.plan(batches[0])
    except snugfit.BudgetError as error:
        print(json.dumps({"minimum_bytes": error.minimum_bytes, "message": str(error)}))
        continue
    for number, batch in enumerate(batches * 2):
        step(batch, update="accumulating" not in job or number % 2 == 1)
    facts = {"planned": plan.peak_bytes, "metered": step.peak_bytes, "seconds": plan.step_seconds}
    facts |= {"recomputed": plan.counts["recompute"], "paged": plan.counts["page"]}
    print(json.dumps(facts))
    del step, plan
