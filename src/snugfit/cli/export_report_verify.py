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


@with_options(InferenceOptions, only=("best", "base", "trust_remote_code"))
def export(
    run: Annotated[
        str, typer.Argument(help="A run, one of its checkpoints, or a PEFT adapter.", metavar="RUN")
    ],
    out: NewFolder,
    kind: Annotated[
        Literal["peft", "merged"] | None,
        flag("The adapter alone, or a whole model.", "--format", shown="what was trained"),
    ] = None,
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
    """Write an adapter for PEFT, or a merged model for transformers."""
    from snugfit.training.run_folder import check_out

    if original_base and kind == "merged":
        raise UsageError(
            "--original-base is for an adapter, so it cannot go with --format merged. To merge "
            "into the original, export with --original-base, and then export that as merged."
        )
    limit = parse_budget(budget)
    check_out(out, resumable=False)
    with libraries.loading(libraries.say):
        from snugfit.commands import export as command
        from snugfit.models.model_files import TRUSTS_REMOTE_CODE
        from snugfit.models.model_reference import resolve

    TRUSTS_REMOTE_CODE.set(given["trust_remote_code"])
    command.export(
        resolve(run, best=given["best"], base=given["base"]),
        out,
        libraries.say,
        kind=kind,
        dtype=dtype,
        for_original_base=original_base,
        budget_bytes=limit if isinstance(limit, int) else None,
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
