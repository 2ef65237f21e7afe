"""The commands that take what training has made: export, report and verify."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from snugfit.cli.flags import Json, flag, options_from, with_options
from snugfit.display import libraries, output
from snugfit.display.reporter import ConsoleReporter
from snugfit.errors import CheckpointError
from snugfit.options.export import ExportOptions
from snugfit.options.inference import InferenceOptions
from snugfit.paths import REPORT_NAME


@with_options(ExportOptions)
def export(
    run: Annotated[
        str, typer.Argument(help="A run, one of its checkpoints, or a PEFT adapter.", metavar="RUN")
    ],
    **given: Any,
) -> None:
    """Write or push a PEFT adapter, a merged model or a GGUF file."""
    from snugfit.training.run_folder import check_out

    options = options_from(ExportOptions, given, model=run)
    if options.out:
        check_out(options.out, resumable=False)
    with libraries.loading(output.say):
        from snugfit.commands import export as command

    output.show_status("Exporting")
    command.export(options, ConsoleReporter(sys.stdout).say)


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
    output.show(f"Wrote {write_report(run, output.say_aside, out)}.")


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
    output.show_status("Checking")
    for finding in command.verify(path, given["base"]):
        findings.append(finding)
        if not as_json:
            detail = finding.detail.replace("\n", "\n         ")
            output.show(f"{finding.verdict:<8} {finding.what}: {detail}")
    damaged = [finding.what for finding in findings if finding.verdict == "damaged"]
    if as_json:
        output.show(
            json.dumps({"ok": not damaged, "findings": [f._asdict() for f in findings]}, indent=2)
        )
    if damaged:
        raise CheckpointError(
            f"{path} fails in {', '.join(damaged)}. Put back what is damaged from a copy. A run "
            "that has a whole checkpoint can still be resumed."
        )
