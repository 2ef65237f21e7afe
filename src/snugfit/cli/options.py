"""The arguments and options that commands share."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from snugfit.data import hub_datasets
from snugfit.data.dataset_files import check_data
from snugfit.errors import UsageError
from snugfit.names import LAYER_DECAY, StrategyName, TaskName
from snugfit.training import settings as defaults
from snugfit.training.settings import Precision, Schedule, Settings, Trial

_Command = Callable[..., None]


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


DATA_HELP = (
    "JSON, JSONL, CSV, TSV, Parquet, Excel or text, compressed or not; a folder of them, or of "
    "images for each class; or a Hugging Face data set's name."
)

Model = Annotated[
    str,
    typer.Argument(
        help="A Hugging Face name, or the folder of a model, a quantized one, an adapter or a run.",
        metavar="MODEL",
    ),
]
Json = Annotated[bool, option("Write JSON instead.", "--json")]
UnusedOut = Annotated[Path | None, option("Accepted as train's, and not used.", metavar="DIR")]
Budget = Annotated[
    str | None,
    option(
        "The most memory that the process may use: 768MiB, 2GB or min.",
        default="what is available",
        metavar="SIZE",
    ),
]
Best = Annotated[bool, option("Take a run's lowest evaluation loss, not its last step.", "--best")]
Base = Annotated[
    str | None, option("Where an adapter's base is, if it has moved.", "--base", metavar="MODEL")
]
Threads = Annotated[int | None, option("Processor threads.", default="one for each core", least=1)]
Scratch = Annotated[
    Path | None,
    option("A folder on a disk for what is paged.", default="the temporary folder", metavar="DIR"),
]
Revision = Annotated[str | None, option("The model's branch, tag or commit on the hub.")]
TrustRemoteCode = Annotated[
    bool, option("Let code that comes with the model run.", "--trust-remote-code")
]
DatasetConfig = Annotated[
    str | None, option("The subset of a Hugging Face data set.", metavar="NAME")
]


def _column(what: str) -> Any:
    return option(f"The column or field of {what}.", default="detected", metavar="NAME")


def opening_options(
    *,
    budget: Annotated[
        str | None,
        option(
            "The most memory that the process may use: 768MiB, 2GB or min. On a GPU, it is the "
            "GPU's memory.",
            default="what is available",
            metavar="SIZE",
        ),
    ] = None,
    device: Annotated[
        str | None,
        option(
            "cpu, cuda or cuda:1. The GPU path is untested.",
            default="cuda if there is one",
            metavar="NAME",
        ),
    ] = None,
    host_budget: Annotated[
        str | None,
        option(
            "On a GPU, the most host memory. What it has no room for is paged to disk.",
            default="what is available",
            metavar="SIZE",
        ),
    ] = None,
    threads: Threads = None,
    scratch: Scratch = None,
    revision: Revision = None,
    trust_remote_code: TrustRemoteCode = False,
    prompt_field: Annotated[str | None, _column("prompts")] = None,
    answer_field: Annotated[str | None, _column("answers")] = None,
    messages_field: Annotated[str | None, _column("conversations")] = None,
    text_field: Annotated[str | None, _column("texts")] = None,
    pair_field: Annotated[str | None, _column("second texts")] = None,
    label_field: Annotated[str | None, _column("labels, or several of 0 and 1: a,b,c")] = None,
    chat_template: Annotated[
        str | None,
        option(
            "A Jinja file, another model's name, or 'standard'.",
            default="the model's",
            metavar="SOURCE",
        ),
    ] = None,
    template_option: Annotated[
        list[str] | None,
        option("A variable of the template, such as enable_thinking=false.", metavar="NAME=VALUE"),
    ] = None,
    omit: Annotated[
        list[str] | None,
        option(
            f"Leave this out of every conversation: {' or '.join(defaults.OMITTABLE)}.",
            metavar="PART",
        ),
    ] = None,
    skip_bad_rows: Annotated[
        bool,
        option("Leave out rows and images that cannot be read, and count them.", "--skip-bad-rows"),
    ] = False,
    encoding: Annotated[
        str | None, option("The data's, such as cp1252.", default="utf-8", metavar="NAME")
    ] = None,
    separator: Annotated[
        str | None,
        option("A table's.", "--separator", "--delimiter", default="detected", metavar="MARK"),
    ] = None,
    sheet: Annotated[
        str | None, option("A workbook's.", default="the only one", metavar="NAME")
    ] = None,
) -> None:
    """Those of `Opening`, for `with_options_of`."""


def _frozen(opening: dict[str, Any]) -> dict[str, Any]:
    return opening | {name: tuple(opening.get(name) or ()) for name in ("template_option", "omit")}


def located(path: Path, config: str | None, split: str | None, usual: str) -> Path:
    """The path itself, or the folder that a Hugging Face data set has been fetched to."""
    if hub_datasets.is_name(path):
        return hub_datasets.fetched(path.as_posix(), config, split or usual)
    if split:
        raise UsageError(f"A split is for a Hugging Face data set, and {path} is not one.")
    return path


def layer_names(listed: str | None) -> tuple[str, ...]:
    names = (name.strip() for name in (listed or "").split(","))
    return tuple(name for name in names if name not in ("", "all-linear"))


def job_settings(
    model: str,
    data: Path | None,
    out: Path | None,
    *,
    lora: Annotated[
        int | None,
        option("Train a LoRA adapter of this rank.", default=defaults.LORA_RANK, metavar="RANK"),
    ] = None,
    full: Annotated[
        bool,
        option(
            "Train the model's own weights instead. That is the default for images, and with a "
            "--strategy.",
            "--full",
        ),
    ] = False,
    strategy: Annotated[
        StrategyName | None,
        option(
            "Which layers train: all; the head; all, at rates that fall with depth; more and more "
            "from the top; or fewer and fewer, by their statistics.",
            default="fine-tune",
        ),
    ] = None,
    freeze: Annotated[
        list[str] | None,
        option("Layers never to train, such as embeddings,layer.[0-2].", metavar="NAMES"),
    ] = None,
    layer_decay: Annotated[
        float | None,
        option("For --strategy decay: from one level to the next.", default=LAYER_DECAY),
    ] = None,
    adapt_norms: Annotated[
        bool, option("Let frozen BatchNorm layers' statistics follow the data.", "--adapt-norms")
    ] = False,
    cache: Annotated[
        bool, option("Keep the frozen first layers' outputs on disk between epochs.")
    ] = Settings.cache,
    monitor_every: Annotated[
        int | None,
        option("Steps between the layers' statistics; 0 for none.", default="10, and 1 at first"),
    ] = None,
    task: Annotated[TaskName | None, option("What to train it for.", default="detected")] = None,
    quantize: Annotated[
        int | None,
        option(
            "First pack the base into 2, 3, 4, 6 or 8 bits, calibrated on DATA.", metavar="BITS"
        ),
    ] = None,
    lora_alpha: Annotated[float | None, option("LoRA's alpha.", default="twice the rank")] = None,
    lora_dropout: Annotated[float, option("LoRA's dropout.")] = Settings.lora_dropout,
    lora_targets: Annotated[
        str | None,
        option(
            "The layers to adapt, such as q_proj,v_proj.", default="all-linear", metavar="NAMES"
        ),
    ] = None,
    batch_size: Annotated[
        int | None,
        option(
            "Examples in a batch.",
            default="{generation}, or {sequence-to-sequence} for an encoder-decoder; to classify, "
            "{regression} texts or {image-classification} images".format(**defaults.BATCH_SIZES),
        ),
    ] = None,
    accumulate: Annotated[
        int, option("Batches in an update.", "--accumulate", "--gradient-accumulation-steps")
    ] = Settings.accumulate,
    max_length: Annotated[
        int | None,
        option(
            "Longer rows are cut to this many tokens.",
            default=f"the model's context; for plain text and classifiers, {defaults.MAX_LENGTH}",
        ),
    ] = None,
    pack: Annotated[
        bool, option("Fill rows with several examples, which do not see each other.", "--pack")
    ] = False,
    steps: Annotated[int | None, option("Train for this many updates.")] = None,
    epochs: Annotated[
        float | None,
        option(
            "Or for this many passes over the data.",
            default=f"1; to classify, {defaults.CLASSIFIER_EPOCHS}",
        ),
    ] = None,
    max_minutes: Annotated[float | None, option("Stop and save after this long.")] = None,
    save_every: Annotated[
        int | None, option("Save a checkpoint after so many steps.", "--save-every", "--save-steps")
    ] = None,
    save_minutes: Annotated[
        float, option("And whenever this long has passed without one.")
    ] = Settings.save_minutes,
    keep: Annotated[
        int,
        option("The latest checkpoints to keep, beside the best.", "--keep", "--save-total-limit"),
    ] = Settings.keep,
    eval: Annotated[Path | None, option("Held-out data to evaluate on.", metavar="DATA")] = None,
    eval_every: Annotated[
        int | None,
        option(
            "Steps between evaluations. The last step has one too.",
            "--eval-every",
            "--eval-steps",
            default="up to 10 in all",
        ),
    ] = None,
    eval_limit: Annotated[
        int | None,
        option(
            "Evaluate on only so many examples: the first, or for a classifier evenly spaced ones.",
            default="all",
        ),
    ] = None,
    holdout: Annotated[
        float | None,
        option(
            "With no --eval, the share of a classifier's data to evaluate on.",
            default=f"{defaults.HOLDOUT_SHARE:g}, up to {defaults.MOST_HELD_OUT} examples",
            metavar="SHARE",
        ),
    ] = None,
    lr: Annotated[
        float | None,
        option(
            "The peak learning rate.",
            "--lr",
            "--learning-rate",
            default=f"{defaults.LORA_RATE:g}, or {defaults.FULL_RATE:g} with --full; for other "
            "tasks, by the model",
        ),
    ] = None,
    head_lr: Annotated[
        float | None, option("The head's own.", default="--lr; to classify, by the model")
    ] = None,
    label_smoothing: Annotated[
        float | None,
        option(
            "The share of a classifier's label to spread over all.",
            default=defaults.LABEL_SMOOTHING,
            metavar="SHARE",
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
        Precision,
        option("The 16-bit ones are autocast, and float16 scales the loss. Weights stay float32."),
    ] = Settings.precision,
    exact: Annotated[
        bool, option("Match eager PyTorch bit for bit, in more time and memory.", "--exact")
    ] = False,
    worker_timeout: Annotated[
        float,
        option("Under torchrun, give up on a worker that is silent this long.", metavar="SECONDS"),
    ] = Settings.worker_timeout,
    base: Base = None,
    labels: Annotated[
        str | None, option("All the classes, in order.", default="the data's", metavar="NAMES")
    ] = None,
    image_size: Annotated[
        int | None, option("Resize images to this.", default="the model's", metavar="PIXELS")
    ] = None,
    dataset_config: DatasetConfig = None,
    split: Annotated[
        str | None, option("The data set's part to train on.", default="train", metavar="NAME")
    ] = None,
    eval_split: Annotated[
        str | None, option("Its part to evaluate on, or that of --eval.", metavar="NAME")
    ] = None,
    **opening: Any,
) -> Settings:
    """The data is fetched if need be, and checked."""
    given: dict[str, Any] = dict(locals())
    for name in ("opening", "dataset_config", "split", "eval_split"):
        del given[name]
    given["lora_targets"] = layer_names(lora_targets)
    given["freeze"] = layer_names(",".join(freeze or ()))
    given["labels"] = tuple(filter(None, map(str.strip, (labels or "").split(","))))
    given["eval"] = eval or (data if eval_split else None)
    settings = Settings(**given, **_frozen(opening))
    if dataset_config and not any(map(hub_datasets.is_name, filter(None, (data, eval)))):
        raise UsageError("--dataset-config is for a Hugging Face data set, and none is named.")
    settings = replace(
        settings,
        data=data and located(data, dataset_config, split, hub_datasets.TRAINING),
        eval=settings.eval
        and located(settings.eval, dataset_config, eval_split, hub_datasets.HELD_OUT),
    )
    for path in filter(None, (settings.data, settings.eval)):
        check_data(path, settings.reading)
    return settings


def trial_settings(
    model: str,
    *,
    best: Best = False,
    base: Base = None,
    precision: Annotated[
        Precision | None, option("The 16-bit ones are autocast.", default="the run's, or float32")
    ] = None,
    **opening: Any,
) -> Trial:
    return Trial(model=model, best=best, base=base, precision=precision, **_frozen(opening))


def with_options_of(*sources: Callable[..., Any]) -> Callable[[_Command], _Command]:
    """Shows Typer the keywords of these functions in place of a command's `**options`."""
    parameters = (p for source in sources for p in inspect.signature(source).parameters.values())
    shared = [p for p in parameters if p.kind == p.KEYWORD_ONLY]

    def decorate(command: _Command) -> _Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        command.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in (*own, *shared)}
        return command

    return decorate
