from pathlib import Path

import torch
from oracle import next_draws, seed_all
from torch import nn

import snugfit
from snugfit.checkpoint.distributed import reseed_worker

FIXTURE = Path(__file__).parents[1] / "fixtures/workers-checkpoint-format-1"


def test_one_process_restores_what_two_workers_of_an_earlier_release_saved():
    model = nn.Sequential(nn.Linear(8, 4), nn.GELU(), nn.Linear(4, 3))
    optimizer = torch.optim.AdamW(model.parameters())
    assert snugfit.Checkpointer(FIXTURE, model, optimizer).restore() == 4
    for parameter in model.parameters():
        assert optimizer.state[parameter]["step"] == 4
        assert optimizer.state[parameter]["exp_avg_sq"].min() > 0


def test_workers_that_share_a_random_state_draw_apart():
    def draws(rank):
        seed_all(0)
        reseed_worker(rank)
        return next_draws()[1:]

    for kind in zip(*map(draws, range(3)), strict=True):
        assert len({*map(str, kind)}) == 3
