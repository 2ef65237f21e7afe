"""The commands that take what training has made: export, report and verify."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from snugfit.cli import libraries
from snugfit.cli.flags import Json, NewFolder, flag, with_options
from snugfit.errors import CheckpointError, UsageError
from snugfit.options.inference import InferenceOptions
from snugfit.options.model_and_data import parse_budget
from snugfit.paths import REPORT_NAME

GgufQuantization = Literal["Q4_K_M", "Q5_K_M", "Q6_K", "Q4_0", "Q5_0", "Q8_0", "BF16", "F16", "F32"]
_QUANTIZATION: GgufQuantization = "Q8_0"


@with_options(InferenceOptions, only=("best", "base", "trust_remote_code"))
def export(
    run: Annotated[
        str, typer.Argument(help="A run, one of its checkpoints, or a PEFT adapter.", metavar="RUN")
    ],
    out: NewFolder,
    kind: Annotated[
        Literal["peft", "merged", "gguf"] | None,
        flag(
            "The adapter alone, a whole model, or a file for llama.cpp and Ollama.",
            "--format",
            shown="what was trained",
        ),
    ] = None,
    quantization: Annotated[
        GgufQuantization | None, flag("How a GGUF model's weights are stored.", shown=_QUANTIZATION)
    ] = None,
    adapter_only: Annotated[
        bool, flag("Write the adapter as GGUF, and not the merged model.", "--adapter-only")
    ] = False,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"], flag("The 16-bit types round the weights.")
    ] = "float32",
    original_base: Annotated[
        bool,
        flag(
            "Write an adapter that was trained on a quantized base for the unquantized model. "
            "Plain PEFT then opens it, and its results differ.",
            "--original-base",
        ),
    ] = False,
    budget: Annotated[
        str | None,
        flag(
            "The most memory that the process may use: 768MiB or 2GB.",
            shown="what is available",
            metavar="SIZE",
        ),
    ] = None,
    **given: Any,
) -> None:
    """Write a PEFT adapter, a merged model or a GGUF file."""
    from snugfit.training.run_folder import check_out

    if original_base and kind == "merged":
        raise UsageError(
            "--original-base is for an adapter, so it cannot go with --format merged. To merge "
            "into the original, export with --original-base, and then export that as merged."
        )
    if kind != "gguf" and (quantization or adapter_only):
        raise UsageError("--quantization and --adapter-only are for --format gguf. Add that.")
    if kind == "gguf" and (original_base or dtype != "float32" or (quantization and adapter_only)):
        raise UsageError(
            "--format gguf takes --quantization or --adapter-only, and neither --dtype nor "
            "--original-base. Leave the others out."
        )
    budget_bytes = limit if isinstance(limit := parse_budget(budget), int) else None
    check_out(out, resumable=False)
    with libraries.loading(libraries.say):
        from snugfit.commands import export as command
        from snugfit.models.model_files import TRUSTS_REMOTE_CODE
        from snugfit.models.model_reference import resolve

    TRUSTS_REMOTE_CODE.set(given["trust_remote_code"])
    reference = resolve(run, best=given["best"], base=given["base"])
    if kind == "gguf":
        chosen = None if adapter_only else quantization or _QUANTIZATION
        command.export_gguf(
            reference, out, libraries.say, quantization=chosen, budget_bytes=budget_bytes
        )
        return
    command.export(
        reference,
        out,
        libraries.say,
        kind=kind,
        dtype=dtype,
        for_original_base=original_base,
        budget_bytes=budget_bytes,
    )


def report(
    run: Annotated[
        Path, typer.Argument(help="A run's folder, even one in progress.", metavar="RUN")
    ],
    out: Annotated[
        Path | None, flag("Where to write it.", shown=f"RUN/{REPORT_NAME}", metavar="FILE")
    ] = None,
) -> None:
    """Write one HTML page about a run. It opens in any browser, with no network."""
    from snugfit.training.run_folder import check_report
    from snugfit.training.run_report import write_report

    if (page := out or run / REPORT_NAME).suffix.lower() in (".html", ".htm"):
        check_report(page)
    print(f"Wrote {write_report(run, libraries.say_aside, out)}.")


@with_options(InferenceOptions, only=("base", "trust_remote_code"))
def verify(
    path: Annotated[
        Path, typer.Argument(help="A run, checkpoints, an export or a model.", metavar="PATH")
    ],
    as_json: Json = False,
    **given: Any,
) -> None:
    """Check a run, a checkpoint or an export for damage. Its base is checked too."""
    with libraries.loading():
        from snugfit.commands import verify as command
        from snugfit.models.model_files import TRUSTS_REMOTE_CODE

    TRUSTS_REMOTE_CODE.set(given["trust_remote_code"])
    findings = []
    for finding in command.verify(path, given["base"]):
        findings.append(finding)
        if not as_json:
            detail = finding.detail.replace("\n", "\n         ")
            print(f"{finding.verdict:<8} {finding.what}: {detail}", flush=True)
    damaged = [finding.what for finding in findings if finding.verdict == "damaged"]
    if as_json:
        print(
            json.dumps({"ok": not damaged, "findings": [f._asdict() for f in findings]}, indent=2)
        )
    if damaged:
        raise CheckpointError(
            f"{path} fails in {', '.join(damaged)}. Put back what is damaged from a copy. A run "
            "that has a whole checkpoint can still be resumed."
        )
