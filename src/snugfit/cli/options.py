"""The options that describe a job, which `train` and `plan` share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from snugfit.training import settings as defaults
from snugfit.training.settings import Precision, Schedule, Settings


def option(
    text: str,
    *names: str,
    default: object = None,
    metavar: str | None = None,
    least: int | None = None,
) -> Any:
    """`default` describes one that depends on the job."""
    shown = f"{text}  [default: {default}]" if default else text
    return typer.Option(*names, help=shown, metavar=metavar, min=least)


def layer_names(listed: str | None) -> tuple[str, ...]:
    names = (name.strip() for name in (listed or "").split(","))
    return tuple(name for name in names if name not in ("", "all-linear"))


def job_settings(
    model: str,
    data: Path | None,
    out: Path | None,
    *,
    budget: Annotated[
        str | None,
        option(
            "The most memory that the process may use: 768MiB, 2GB or min.",
            default="what is available",
            metavar="SIZE",
        ),
    ] = None,
    lora: Annotated[
        int | None,
        option("Train a LoRA adapter of this rank.", default=defaults.LORA_RANK, metavar="RANK"),
    ] = None,
    full: Annotated[bool, option("Train every weight instead.", "--full")] = False,
    lora_alpha: Annotated[float | None, option("LoRA's alpha.", default="twice the rank")] = None,
    lora_dropout: Annotated[float, option("LoRA's dropout.")] = Settings.lora_dropout,
    lora_targets: Annotated[
        str | None,
        option(
            "The layers to adapt, such as q_proj,v_proj.", default="all-linear", metavar="NAMES"
        ),
    ] = None,
    batch_size: Annotated[int, option("Examples in a batch.")] = Settings.batch_size,
    accumulate: Annotated[
        int, option("Batches in an update.", "--accumulate", "--gradient-accumulation-steps")
    ] = Settings.accumulate,
    max_length: Annotated[
        int | None, option("Longer rows are cut to this many tokens.", default=defaults.MAX_LENGTH)
    ] = None,
    steps: Annotated[int | None, option("Train for this many updates.")] = None,
    epochs: Annotated[
        float | None, option("Or for this many passes over the data.", default=1)
    ] = None,
    max_minutes: Annotated[float | None, option("Stop and save after this long.")] = None,
    lr: Annotated[
        float | None,
        option(
            "The peak learning rate.",
            "--lr",
            "--learning-rate",
            default=f"{defaults.LORA_RATE:g}, or {defaults.FULL_RATE:g} with --full",
        ),
    ] = None,
    warmup_steps: Annotated[
        int | None,
        option("Steps over which the rate rises.", default=f"{defaults.WARMUP_SHARE:.0%} of them"),
    ] = None,
    schedule: Annotated[Schedule, option("How the rate then falls.")] = Settings.schedule,
    weight_decay: Annotated[
        float, option("AdamW's decay, on matrices only.")
    ] = Settings.weight_decay,
    clip_norm: Annotated[
        float,
        option("Clip gradients to this norm; 0 for never.", "--clip-norm", "--max-grad-norm"),
    ] = Settings.clip_norm,
    seed: Annotated[int, option("For the shuffle, the adapter and dropout.")] = Settings.seed,
    precision: Annotated[
        Precision, option("bfloat16 is autocast: trained weights stay float32.")
    ] = Settings.precision,
    exact: Annotated[
        bool, option("Match eager PyTorch bit for bit, in more time and memory.", "--exact")
    ] = False,
    threads: Annotated[
        int | None, option("Processor threads.", default="one for each core")
    ] = None,
    scratch: Annotated[
        Path | None,
        option(
            "A folder on a disk for what is paged.", default="the temporary folder", metavar="DIR"
        ),
    ] = None,
    revision: Annotated[str | None, option("The model's branch, tag or commit on the hub.")] = None,
    prompt_field: Annotated[
        str | None, option("The field that holds prompts.", default="detected", metavar="NAME")
    ] = None,
    answer_field: Annotated[
        str | None, option("The field that holds answers.", default="detected", metavar="NAME")
    ] = None,
) -> Settings:
    given: dict[str, Any] = dict(locals())
    given["lora_targets"] = layer_names(lora_targets)
    return Settings(**given)


def with_job_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the keywords of `job_settings` in place of the command's `**options`."""
    own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
    shared = [
        p for p in inspect.signature(job_settings).parameters.values() if p.kind == p.KEYWORD_ONLY
    ]
    command.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    command.__annotations__ = {p.name: p.annotation for p in (*own, *shared)}
    return command
