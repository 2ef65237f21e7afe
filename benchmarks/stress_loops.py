"""Runs a job of `stress.py` in a loop of its own or under a trainer, with a budget or eagerly."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from stress_jobs import STEPS, Job

import snugfit


def run(job: Job, model: Any, optimizer: Any, folder: Path, budget: int | None) -> list[Any]:
    """Returns the losses."""
    config = snugfit.MemoryOptimizationConfig(**dict.fromkeys(job.off, False))
    options = None if budget is None else {"budget": budget, "exact": job.exact, "config": config}
    return LOOPS[job.loop](job, model, optimizer, folder, options)


def own(job: Job, model: Any, optimizer: Any, _folder: Path, options: Any) -> list[Any]:
    loss_fn, clip_norm, losses = job.loss_fn(), 1.0 if job.clips else None, []

    def eagerly(batch: Any, update: bool) -> torch.Tensor:
        with job.autocast():
            loss = loss_fn(model, batch)
        loss.backward()
        if optimizer and update:
            if clip_norm:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    if options:
        # With one shape, the minimum has no room for others.
        options |= {"loss_fn": loss_fn, "clip_norm": clip_norm, "dynamic": len({*job.lengths}) > 1}
        step = job.autocast()(snugfit.TrainStep(model, optimizer, **options))
    torch.manual_seed(job.seed)
    for number in range(STEPS):
        losses.append(
            (step if options else eagerly)(job.batch(number), update=job.updates_at(number))
        )
    return losses


def loader_of(job: Job) -> Any:
    return torch.utils.data.DataLoader([*map(job.batch, range(STEPS))], batch_size=None)


def under_trainer(job: Job, model: Any, optimizer: Any, folder: Path, options: Any) -> list[Any]:
    loss_fn, losses = job.loss_fn(), []

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self) -> Any:
            return loader_of(job)

        def compute_loss(self, model: Any, inputs: Any, **_: Any) -> Any:
            with job.autocast():
                return loss_fn(model, inputs)

        def training_step(self, *args: Any, **kwargs: Any) -> Any:
            losses.append(super().training_step(*args, **kwargs))
            return losses[-1]

    arguments = transformers.TrainingArguments(
        str(folder / "trainer"),
        num_train_epochs=1,
        gradient_accumulation_steps=1 + job.accumulates,
        max_grad_norm=float(job.clips),
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        # Without a cache, eager code looks at the positions and a trace does not, so bits differ.
        use_cache=True,
    )
    trainer = Trainer(model, arguments, optimizers=(optimizer, None), train_dataset=[None])
    trainer.remove_callback(transformers.PrinterCallback)
    (snugfit.set_budget(trainer, **options) if options else trainer).train()
    return losses


def under_lightning(job: Job, model: Any, optimizer: Any, folder: Path, options: Any) -> list[Any]:
    import lightning

    logging.disable(logging.INFO)
    loss_fn, losses = job.loss_fn(), []

    class Module(lightning.LightningModule):
        def training_step(self, batch: Any) -> Any:
            with job.autocast():
                return loss_fn(self.model, batch)

        def on_train_batch_end(self, outputs: Any, *_: Any) -> None:
            losses.append(outputs["loss"])

        def configure_optimizers(self) -> Any:
            return optimizer

    (module := Module()).model = model
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=1 + job.accumulates,
        gradient_clip_val=1.0 if job.clips else None,
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    torch.manual_seed(job.seed)
    (snugfit.set_budget(trainer, **options) if options else trainer).fit(module, loader_of(job))
    return losses


LOOPS: dict[str, Callable[..., list[Any]]] = {
    "own": own,
    "Trainer": under_trainer,
    "Lightning": under_lightning,
}
