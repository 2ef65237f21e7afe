import lightning
import pytest
import torch
import torchmetrics
from oracle import assert_same
from tiny import blocks
from torch import nn
from torch.nn import functional as F

import snugfit
from snugfit.eager import fallback

pytestmark = [
    pytest.mark.filterwarnings("ignore:::lightning"),
    pytest.mark.filterwarnings("ignore:.*eagerly:snugfit.SnugfitWarning"),
]


class Plain(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(blocks(2), nn.Linear(16, 3))

    def training_step(self, batch, index):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        self.log_dict({"val": F.cross_entropy(self.net(batch[0]), batch[1])})

    def predict_step(self, batch):
        return self.net(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class Counting(Plain):
    def training_step(self, batch, index):
        scale = (2 if index % 2 else 1) * (self.current_epoch + 1)
        return {"loss": super().training_step(batch, index) * scale, "rows": batch[1]}


class Measuring(Plain):
    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def training_step(self, batch, index):
        self.accuracy(logits := self.net(batch[0]), batch[1])
        self.log("accuracy", self.accuracy, on_epoch=True)
        return F.cross_entropy(logits, batch[1])


class Prying(Plain):
    def training_step(self, batch, index):
        self.log("rate", self.trainer.optimizers[0].param_groups[0]["lr"])
        return None if index == 2 else super().training_step(batch, index)


class Searching(Plain):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=2, history_size=2)


class Recorder(lightning.Callback):
    def __init__(self):
        self.seen = []

    def on_after_backward(self, trainer, module):
        self.seen.append(float(module.net[1].bias.grad.norm()))

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.seen += [{k: v.tolist() for k, v in (outputs or {}).items()}]
        self.seen += [{k: float(v) for k, v in trainer.callback_metrics.items()}]


def fit(kind, budget=False, **settings):
    torch.manual_seed(0)
    module, recorder = kind(), Recorder()
    data = torch.utils.data.TensorDataset(torch.randn(20, 16), torch.randint(3, (20,)))
    loader = torch.utils.data.DataLoader(data, 4)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        callbacks=[recorder],
        **settings,
    )
    if budget is not False:
        snugfit.set_budget(trainer, budget, exact=True)
    trainer.fit(module, loader, loader)
    return module, [*recorder.seen, torch.cat(trainer.predict(module, loader)).tolist()]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (Plain, {}),
        (Plain, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}),
        (Plain, {"precision": "bf16-mixed"}),
        (Counting, {}),
        (Measuring, {}),
        (Prying, {}),
        (Searching, {}),
    ],
)
def test_all_that_is_logged_and_learned_is_as_without_a_budget(kind, settings):
    (theirs, expected), (ours, found) = fit(kind, **settings), fit(kind, "min", **settings)
    assert found == expected
    assert_same(ours.state_dict(), theirs.state_dict())


def test_each_kind_of_step_is_traced_once(monkeypatch):
    made, trace = [], fallback.trace
    monkeypatch.setattr(fallback, "trace", lambda *a, **k: made.append(1) or trace(*a, **k))
    fit(Plain, None, num_sanity_val_steps=0)
    assert len(made) == 3


def test_torchmetrics_leaves_the_step_planned(plans):
    fit(Measuring, None)
    assert not [note for plan in plans for note in plan.graph.notes if "eagerly" in note]
    assert len(plans) <= 5


def test_a_checkpoint_is_written_with_no_copy_in_memory_and_opens_as_usual(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning.fabric.plugins.io.torch_io._atomic_save", None)
    module, _ = fit(Plain, "min")
    module.trainer.save_checkpoint(path := tmp_path / "new" / "last.ckpt")
    assert_same(Plain.load_from_checkpoint(path).state_dict(), module.state_dict())
    assert list(path.parent.iterdir()) == [path]


def test_a_checkpoint_at_a_url_is_written_with_no_copy_in_memory(monkeypatch):
    monkeypatch.setattr("lightning.fabric.plugins.io.torch_io._atomic_save", None)
    module, _ = fit(Plain, "min")
    module.trainer.save_checkpoint(url := "memory://runs/last.ckpt")
    assert_same(Plain.load_from_checkpoint(url).state_dict(), module.state_dict())


def test_optimizing_by_hand_is_refused():
    class Manual(Plain):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

    with pytest.raises(snugfit.SnugfitError, match="needs automatic optimization"):
        fit(Manual, None)
