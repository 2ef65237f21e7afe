"""`snugfit export`: writes a result for PEFT, for transformers, or for llama.cpp and Ollama."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from snugfit import system
from snugfit.device_and_budget import Say
from snugfit.errors import UsageError
from snugfit.models import export as exporting
from snugfit.models import hub_upload, model_files
from snugfit.models.gguf_format import export as gguf_export
from snugfit.models.model_reference import ModelReference, resolve
from snugfit.options.export import GGUF_QUANTIZATION, ExportOptions
from snugfit.paths import CARD_NAME, has_run_layout
from snugfit.sizes import format_size
from snugfit.tasks.load import code_to_open, how_to_open, open_as_trained
from snugfit.tasks.registry import task_of
from snugfit.training.model_card import (
    CardSubject,
    edited_card,
    is_as_written,
    public_name,
    write_card,
)
from snugfit.training.run_folder import holding
from snugfit.weights.scratch import scratch_folder


class ExportResult(NamedTuple):
    """`out` is the folder, and `url` the repository's address, for whichever was asked."""

    out: Path | None
    url: str | None
    weight_bytes: int


def export(options: ExportOptions, say: Say) -> ExportResult:
    model_files.TRUSTS_REMOTE_CODE.set(options.trust_remote_code)
    reference = resolve(options.model, best=options.best, base=options.base)
    if options.push is None:
        assert options.out
        return ExportResult(options.out, None, _write(reference, options, options.out, say))
    _require_public_base(reference, options)
    options = replace(options, push=(repo := hub_upload.checked_repo(options.push, options.public)))
    with tempfile.TemporaryDirectory(dir=None if options.out else scratch_folder(None)) as staging:
        out = options.out or Path(staging)
        nbytes = _write(reference, options, out, say if options.out else lambda _text: None)
        say(f"Uploading {format_size(nbytes)} to {repo}...")
        system.trim_heap()
        outcome = f"The export is whole in {out}. " if options.out else ""
        left_out = []
        if (card := hub_upload.card_in(repo)) and not is_as_written(card):
            say("The repository's own model card stays as it is.")
            left_out = [CARD_NAME]
        url = hub_upload.upload(out, repo, options.public, bool(options.budget), outcome, left_out)
    say(f"Pushed it to {url}, which is {'public' if options.public else 'private'}.")
    return ExportResult(options.out, url, nbytes)


def _is_merged(reference: ModelReference, options: ExportOptions) -> bool:
    return options.format == "merged" or (options.format is None and reference.adapter is None)


def _require_public_base(reference: ModelReference, options: ExportOptions) -> None:
    if options.format == "gguf" or reference.adapter is None or _is_merged(reference, options):
        return
    base = exporting.original_base(reference) if options.original_base else reference.whole
    if Path(base.name).exists():
        raise UsageError(
            f"The adapter's base, {base.name}, is only on this machine, so no one could use the "
            "adapter, and its files would name that path. Push a whole model, with --format merged."
        )


def _write(reference: ModelReference, options: ExportOptions, out: Path, say: Say) -> int:
    """Returns the bytes of the weights."""
    task = task_of(model_files.load_config(reference.whole), reference.manifest.usage)
    name, run = options.push or out.resolve().name, _run_of(reference)
    base = public_name(reference.whole.name) if reference.adapter else None
    card = CardSubject(name, "gguf", task, reference.manifest.step, "", run, base)
    if options.format == "gguf":
        return _write_gguf(reference, options, out, say, card)
    merge, dtype = _is_merged(reference, options), options.dtype
    original = exporting.original_base(reference) if options.original_base else None
    if merge and reference.adapter:
        usage = {**reference.manifest.usage, **task.usage_once_merged(reference.whole)}
        reference = replace(reference, manifest=replace(reference.manifest, usage=usage))
    opener = code_to_open(name, task, original or reference.whole, merge, dtype)
    card = replace(card, kind="merged" if merge else "peft", opener=opener)

    def write(to: Path) -> int:
        limit, kind = options.budget_bytes, getattr(torch, dtype)
        nbytes = exporting.export(reference, open_as_trained, to, merge, kind, limit, original)
        # The run's own card tells of an adapter, if that is what it trained.
        if run and merge == (reference.adapter is None) and (edited := edited_card(run)):
            (to / CARD_NAME).write_bytes(edited)
        write_card(to, card)
        return nbytes

    with holding(out, resumable=False) as folder:
        nbytes = folder.publish(write)
    step = "" if reference.manifest.step is None else f" of step {reference.manifest.step:,}"
    say(
        f"Wrote the {'model' if merge else 'adapter'}{step} to {out}: {format_size(nbytes)} in "
        f"{dtype}. Open it with\n"
        + how_to_open(str(out), task, original or reference.whole, merge, dtype)
    )
    if original:
        say(f"It is for {original.name}, on which its results differ from those of training.")
    elif options.format is None and not merge:
        say("For a whole model, which opens without PEFT or the base, add --format merged.")
    return nbytes


def _run_of(reference: ModelReference) -> Path | None:
    path = reference.checkpoint.path.parents[1] if reference.checkpoint else Path(reference.name)
    return path if has_run_layout(path) else None


def _write_gguf(
    reference: ModelReference, options: ExportOptions, out: Path, say: Say, card: CardSubject
) -> int:
    quantization = None if options.adapter_only else options.quantization or GGUF_QUANTIZATION
    name = gguf_export.MODEL_NAME if quantization else gguf_export.ADAPTER_NAME
    command = "llama-cli -m" if quantization else "llama-cli -m BASE.gguf --lora"

    def write(to: Path) -> int:
        limit = options.budget_bytes
        nbytes = gguf_export.export(reference, open_as_trained, to, quantization, limit)
        write_card(to, replace(card, opener=f"{command} {name}"))
        return nbytes

    with holding(out, resumable=False) as folder:
        nbytes = folder.publish(write)
    say(
        f"Wrote the {'model' if quantization else 'adapter'} to {out / name}: "
        f"{format_size(nbytes)} in {quantization or 'F32'}. Run it with\n"
        f"  {command} {system.quoted(str(out / name))}\nor give it to Ollama with\n"
        f"  ollama create NAME -f {system.quoted(str(out / gguf_export.MODELFILE_NAME))}"
    )
    if not (quantization or reference.whole.is_gguf):
        say(f"For Ollama, first put {reference.whole.name} there as base.gguf.")
    return nbytes
