"""The `quantize` command."""

import json
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from snugfit.cli import libraries
from snugfit.cli.options import (
    DATA_HELP,
    Best,
    DatasetConfig,
    Json,
    layer_names,
    located,
    opening_options,
    option,
    trial_settings,
    with_options_of,
)
from snugfit.data import hub_datasets
from snugfit.data.dataset_files import check_data
from snugfit.errors import UsageError
from snugfit.graph.quantized_layout import check_bits
from snugfit.sizes import format_size
from snugfit.training.settings import MAX_LENGTH

_METHODS = "gptq, activation-aware, mse, percentile, abs-mean or min-max."


@with_options_of(opening_options)
def quantize(
    model: Annotated[
        str, typer.Argument(help="A Hugging Face name, or a whole model's folder.", metavar="MODEL")
    ],
    out: Annotated[Path, option("A new or empty folder.", metavar="DIR")],
    bits: Annotated[int | None, option("2, 3, 4, 6 or 8.", default=4, metavar="N")] = None,
    size: Annotated[
        str | None,
        option("Or the most that the weights may take, such as 64MiB.", "--size", metavar="SIZE"),
    ] = None,
    data: Annotated[
        Path | None, option(f"What to calibrate on. {DATA_HELP}", metavar="FILE")
    ] = None,
    calibration: Annotated[
        str | None, option(_METHODS, default="gptq with --data, or else mse", metavar="NAME")
    ] = None,
    group_size: Annotated[
        str, option("The weights that share a scale: a number, row or tensor.", metavar="N")
    ] = "32",
    symmetric: Annotated[bool, option("Store no zero points.", "--symmetric")] = False,
    embedding_bits: Annotated[
        int | None, option("For embeddings.", default="--bits, but at least 6", metavar="N")
    ] = None,
    skip: Annotated[
        str | None, option("Layers to leave as they are, such as lm_head.", metavar="NAMES")
    ] = None,
    samples: Annotated[
        int | None, option("Examples to calibrate on.", default="by the model's width", least=1)
    ] = None,
    max_length: Annotated[
        int | None, option("Longer rows are cut to this many tokens.", default=MAX_LENGTH, least=2)
    ] = None,
    eval: Annotated[
        Path | None, option("Measure the loss on this.", default="part of --data", metavar="FILE")
    ] = None,
    every: Annotated[bool, option("List every tensor, not each kind once.", "--all")] = False,
    as_json: Json = False,
    best: Best = False,
    dataset_config: DatasetConfig = None,
    **options: Any,
) -> None:
    """Pack a model's weights into a few bits each. Every other command takes the result."""
    start = time.monotonic()
    trial = trial_settings(model, best=best, **options)
    if bits is not None and size is not None:
        raise UsageError("Give --bits or --size, not both.")
    for name, given in (("--bits", bits), ("--embedding-bits", embedding_bits)):
        if given is not None:
            check_bits(given, name)
    if samples and not data:
        raise UsageError("--samples needs a file to take them from: --data FILE.")
    groups = _group_size(group_size)
    trial.require_suits("generation")
    data = data and located(data, dataset_config, None, hub_datasets.TRAINING)
    eval = eval and located(eval, dataset_config, None, hub_datasets.HELD_OUT)
    for path in filter(None, (data, eval)):
        check_data(path, trial.reading)
    from snugfit.training.run_folder import check_out

    check_out(out, resumable=False)

    with libraries.loading():
        from snugfit import system
        from snugfit.cli.console import ConsoleReporter
        from snugfit.models.quantize import size_in_bytes
        from snugfit.quantization.calibration import calibration_named
        from snugfit.quantization.scheme import Scheme
        from snugfit.training.quantizing import Samples, quantize_model

    scheme = Scheme(
        bits=bits or Scheme.bits,
        calibration=None if calibration is None else calibration_named(calibration),
        group_size=groups,
        symmetric=symmetric,
        embedding_bits=embedding_bits,
        size_bytes=None if size is None else size_in_bytes(size),
        skip=layer_names(skip),
    )
    files = Samples(data, eval, samples, max_length)
    with closing(ConsoleReporter(sys.stderr if as_json else sys.stdout)) as reporter:
        libraries.show_warnings(reporter.say)
        report = quantize_model(trial, scheme, files, out, reporter.say, reporter.working)
    peak_bytes = system.high_water_bytes()
    if as_json:
        print(json.dumps(report.to_dict() | {"peak_bytes": peak_bytes}))
        return
    print(
        f"{report.table(fold=not every)}\nWrote {out} in {time.monotonic() - start:.0f} s, at a "
        f"peak of {format_size(peak_bytes)}. Give it to any command as MODEL, or open it with\n"
        f"  snugfit.load({str(out)!r})"
    )


def _group_size(given: str) -> int | str | None:
    if given.isascii() and given.isdigit() and 0 < len(given.lstrip("0")) < 10:
        return int(given)
    if given.lower() not in ("row", "tensor"):
        raise UsageError(f"--group-size must be a number above 0, row or tensor, not {given!r}.")
    return "row" if given.lower() == "row" else None
