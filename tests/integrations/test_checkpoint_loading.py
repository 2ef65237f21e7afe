"""A trainer resumes from its own checkpoint within the budget, and learns what it would have."""

import pytest
from outside import run_measured

from snugfit import system
from snugfit.sizes import MIB

JOB = """
import sys, warnings, torch, snugfit
from torch import nn

warnings.simplefilter("ignore")
kind, folder, budget = sys.argv[1], sys.argv[2], int(sys.argv[3])
torch.manual_seed(0)
rows = [{"x": row} for row in torch.randn(3, 1024)]

def layers():
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24)))

if kind == "transformers":
    import transformers

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = layers()

        def forward(self, x):
            return {"loss": self.layers(x).square().mean()}

    arguments = transformers.TrainingArguments(
        folder, max_steps=3, save_steps=2, per_device_train_batch_size=1, use_cpu=True,
        save_strategy="no" if budget else "steps", disable_tqdm=True, learning_rate=1e-3,
    )
    trainer = transformers.Trainer(model := Model(), arguments, train_dataset=rows)
    if budget:
        snugfit.set_budget(trainer, budget)
    trainer.train(f"{folder}/checkpoint-2" if budget else None)
else:
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = layers()

        def training_step(self, batch):
            return self.layers(batch["x"]).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def on_train_epoch_start(self):
            if self.current_epoch == 2 and not budget:
                self.trainer.save_checkpoint(f"{folder}/last.ckpt")

    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=3, logger=False, enable_checkpointing=False,
        enable_progress_bar=False, enable_model_summary=False,
    )
    if budget:
        snugfit.set_budget(trainer, budget)
    loader = torch.utils.data.DataLoader(rows, 3)
    url = f"file://{folder}/last.ckpt" if budget else None
    trainer.fit(model := Model(), loader, ckpt_path=url)
print(model.layers[-1].bias.norm().item())
"""
# The weights take 96 MiB, and the checkpoint three times that.
BUDGET_BYTES = 720 * MIB


@pytest.mark.slow
@pytest.mark.skipif(not system.IS_TESTED, reason="the meter is tested on Linux")
@pytest.mark.parametrize("kind", ["transformers", "lightning"])
def test_resuming_keeps_to_the_budget(kind, tmp_path):
    whole, resumed = (run_measured("-c", JOB, kind, tmp_path, n) for n in (0, BUDGET_BYTES))
    assert resumed.stdout, resumed.stderr
    expected, found = (float(run.stdout.split()[-1]) for run in (whole, resumed))
    assert found == pytest.approx(expected, rel=1e-5)
    assert resumed.peak_bytes <= BUDGET_BYTES
