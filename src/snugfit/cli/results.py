"""The commands that take what training has made: export, report and verify."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from snugfit.cli import libraries
from snugfit.cli.options import (
    Base,
    Best,
    Budget,
    Json,
    TrustRemoteCode,
    option,
)
from snugfit.errors import CheckpointError, UsageError
from snugfit.paths import REPORT_NAME
from snugfit.sizes import format_size
from snugfit.training.settings import budget_in_bytes


def export(
    run: Annotated[
        str, typer.Argument(help="A run, one of its checkpoints, or a PEFT adapter.", metavar="RUN")
    ],
    out: Annotated[Path, option("A new or empty folder.", metavar="DIR")],
    kind: Annotated[
        Literal["peft", "merged"] | None,
        option("The adapter alone, or a whole model.", "--format", default="what was trained"),
    ] = None,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"], option("The 16-bit types round the weights.")
    ] = "float32",
    original_base: Annotated[
        bool,
        option(
            "Write an adapter that was trained on a quantized base for the unquantized model. "
            "Plain PEFT then opens it, and its results differ.",
            "--original-base",
        ),
    ] = False,
    best: Best = False,
    base: Base = None,
    budget: Budget = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Write an adapter for PEFT, or a merged model for transformers."""
    from snugfit.training.run_folder import check_out, holding

    if original_base and kind == "merged":
        raise UsageError(
            "--original-base is for an adapter, so it cannot go with --format merged. To merge "
            "into the original, export with --original-base, and then export that as merged."
        )
    budget_bytes = budget_in_bytes(budget)
    check_out(out, resumable=False)

    with libraries.loading():
        import torch

        from snugfit.models import export, model_files, model_reference
        from snugfit.models.tasks import Task

    libraries.show_warnings(print)
    model_files.TRUSTS_REMOTE_CODE.set(trust_remote_code)
    reference = model_reference.resolve(run, best=best, base=base)
    merge = kind == "merged" or (kind is None and reference.adapter is None)
    original = export.original_base(reference) if original_base else None
    with holding(out, resumable=False) as folder:
        nbytes = folder.publish(
            lambda to: export.export(
                reference, to, merge, getattr(torch, dtype), budget_bytes, for_base=original
            )
        )
    step = "" if reference.manifest.step is None else f" of step {reference.manifest.step:,}"
    task = Task.of(model_files.load_config(reference.whole), reference.manifest.usage)
    opener = export.how_to_open(str(out), merge, dtype, original or reference.whole, task)
    print(
        f"Wrote the {'model' if merge else 'adapter'}{step} to {out}: {format_size(nbytes)} in "
        f"{dtype}. Open it with\n{opener}"
    )
    if original:
        print(f"It is for {original.name}, on which its results differ from those of training.")
    elif kind is None and not merge:
        print("For a whole model, which opens without PEFT or the base, add --format merged.")


def report(
    run: Annotated[
        Path, typer.Argument(help="A run's folder, even one in progress.", metavar="RUN")
    ],
    out: Annotated[
        Path | None, option("Where to write it.", default=f"RUN/{REPORT_NAME}", metavar="FILE")
    ] = None,
) -> None:
    """Write one HTML page about a run. It opens in any browser, with no network."""
    from snugfit.training.reporting import write_report
    from snugfit.training.run_folder import check_report

    if (page := out or run / REPORT_NAME).suffix.lower() in (".html", ".htm"):
        check_report(page)
    print(f"Wrote {write_report(run, libraries.say_aside, out)}.")


def verify(
    path: Annotated[
        Path, typer.Argument(help="A run, checkpoints, an export or a model.", metavar="PATH")
    ],
    base: Base = None,
    as_json: Json = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Check a run, a checkpoint or an export for damage. Its base is checked too."""
    with libraries.loading():
        from snugfit.models.model_files import TRUSTS_REMOTE_CODE
        from snugfit.training import verification

    TRUSTS_REMOTE_CODE.set(trust_remote_code)
    findings = []
    for finding in verification.verify(path, base):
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
