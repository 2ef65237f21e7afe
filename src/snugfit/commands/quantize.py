"""`snugfit quantize`: calibrates a whole model on some data, and writes it quantized."""

from pathlib import Path
from typing import Any

from snugfit import system
from snugfit.data.batches import Batch
from snugfit.data.causal_examples import CausalExamples, read_examples
from snugfit.data.dataset_files import DataFiles
from snugfit.device_and_budget import Resources, Say, configure_process
from snugfit.errors import UsageError
from snugfit.models import export, loading, model_files
from snugfit.models.export import TokenizerFiles
from snugfit.models.manifests import Manifest
from snugfit.models.model_reference import ModelReference, resolve
from snugfit.models.quantize import size_in_bytes
from snugfit.options.inference import QuantizeOptions
from snugfit.options.model_and_data import fitted_length, parse_budget
from snugfit.quantization.calibration_methods import calibration_named
from snugfit.quantization.pipeline import Progress
from snugfit.quantization.report import QuantizationReport
from snugfit.quantization.scheme import Scheme
from snugfit.sizes import counted
from snugfit.tasks.chat_options import chat_for
from snugfit.training import quantizing
from snugfit.training.quantizing import calibration_tokens, evenly, spread
from snugfit.training.run_folder import holding

_HELD_OUT_TOKENS, _ONE_HELD_OUT_IN = 2048, 4
_EXAMPLES_READ = 4096


def quantize(options: QuantizeOptions, say: Say, progress: Progress) -> QuantizationReport:
    scheme = Scheme(
        bits=options.bits or Scheme.bits,
        calibration=None if options.calibration is None else calibration_named(options.calibration),
        group_size=options.groups,
        symmetric=options.symmetric,
        embedding_bits=options.embedding_bits,
        size_bytes=None if options.size is None else size_in_bytes(options.size),
        skip=options.skip,
    ).for_data(options.data is not None)
    resources = Resources(budget=parse_budget(options.budget), scratch=options.scratch)
    with holding(options.out, resumable=False) as folder:
        configure_process(options)
        reference = resolve(options.model, options.revision, best=options.best)
        if reference.adapter:
            raise UsageError(
                f"{options.model} is an adapter. First make a whole model of it with "
                "`snugfit export --format merged`, and quantize that."
            )
        config = model_files.load_config(reference.whole)
        if model_files.is_quantized(reference.whole):
            raise UsageError(
                f"{reference.whole.name} is already quantized. Rounding twice loses more, so "
                "start from the original model."
            )
        examples, held, files = _read(options, reference, config, say)
        system.trim_heap()
        model = quantizing.open_whole(reference)
        for read in filter(None, (examples, held)):
            loading.require_known_ids(model, read.highest_id(), options.model)
        batches, held_out = _choose(model, scheme, examples, held, options.samples, say)
        quantizing.require_disk(options.out, model, scheme)
        report = quantizing.quantize_within(
            resources, "--budget", model, scheme, batches, held_out, progress
        )
        origin = None if reference.checkpoint else model_files.pinned(reference.whole)
        manifest, record = Manifest(usage=reference.manifest.usage), report.to_dict()
        folder.publish(
            lambda to: quantizing.write_model(to, model, files, manifest, origin, report=record),
            say=say,
        )
    return report


def _read(
    options: QuantizeOptions, reference: ModelReference, config: Any, say: Say
) -> tuple[CausalExamples | None, CausalExamples | None, TokenizerFiles]:
    """The examples to calibrate on, those held out, and the tokenizer's or processor's files."""
    source, paths = reference.tokenizer, (options.data, options.eval)
    if not model_files.has_tokenizer(source) and not any(paths):
        return None, None, export.pack_processor(source)
    if any(paths) and (
        config.is_encoder_decoder or not hasattr(config.get_text_config(), "vocab_size")
    ):
        raise UsageError(
            f"{reference.name} is a {config.model_type} model, and the command calibrates only "
            "decoders and encoders of text. Leave out the data, or use snugfit.quantize in Python."
        )
    if options.eval and not model_files.is_causal(config):
        raise UsageError(f"--eval needs a causal language model, and {reference.name} is not one.")
    chat = chat_for(options, reference, config)
    tokenizer = model_files.load_tokenizer(source)
    # The model keeps its own template, whichever the data is read with.
    files = {**export.pack_processor(source), **export.pack_tokenizer(tokenizer, source)}
    chat.installed_in(tokenizer)
    length = fitted_length(options.max_length, model_files.longest_input(config), reference.name)
    limit = max(_EXAMPLES_READ, 2 * (options.samples or 0))

    def read(title: str, path: Path, held_out: bool) -> CausalExamples:
        data = DataFiles.at(path, options.reading, held_out=held_out)
        examples = read_examples(data, tokenizer, length, options.fields, limit, chat=chat)
        say(f"{title}: {'the first ' if len(examples) == limit else ''}{examples.summary(length)}")
        return examples

    examples = read("Data", options.data, held_out=False) if options.data else None
    held = read("Evaluation", options.eval, held_out=True) if options.eval else None
    return examples, held, files


def _choose(
    model: Any,
    scheme: Scheme,
    examples: CausalExamples | None,
    held: CausalExamples | None,
    samples: int | None,
    say: Say,
) -> tuple[list[Batch], list[Batch]]:
    """The batches to calibrate on, and those to measure the loss on."""
    rows, held_rows = list(range(len(examples or ()))), list(range(len(held or ())))
    is_calibrating = scheme.method.needs_data or scheme.size_bytes
    if examples and not held and model_files.is_causal(model.config):
        held, held_rows = examples, rows[_ONE_HELD_OUT_IN - 1 :: _ONE_HELD_OUT_IN]
        held_rows = spread(examples, held_rows if is_calibrating else rows, _HELD_OUT_TOKENS)
        rows = sorted(set(rows) - set(held_rows))
    batches, held_out = [], []
    if examples and is_calibrating:
        if samples:
            rows = evenly(rows, samples)
        else:
            rows = spread(examples, rows, calibration_tokens(model, scheme))
        batches = [examples.inputs_of(row) for row in rows]
        tokens = examples.lengths()[rows].sum()
        say(f"Calibrating on {counted(len(rows), 'example')} ({tokens:,} tokens).")
    if held and held_rows:
        # One length is one plan.
        longest = [int(held.lengths()[held_rows].max())]
        held_out = [held.batch([row], 1, longest) for row in held_rows]
        say(f"Measuring the loss on {counted(len(held_rows), 'held-out example')}.")
    elif examples:
        say("No loss is measured: that needs a causal language model, and four examples or more.")
    return batches, held_out
