"""Sets up a vision-language model's processor, and reads prompts with their images."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from snugfit.data import image_rows
from snugfit.data.chat.options import ChatOptions
from snugfit.data.dataset_files import DataFiles
from snugfit.data.field_detection import Fields, read_question
from snugfit.data.image_inputs import ImageDecoder
from snugfit.data.media import MediaFiles
from snugfit.data.predict_inputs import Prompt, read_prompts
from snugfit.data.rows import RowError
from snugfit.data.tokenization import RowEncoder
from snugfit.data.vision_examples import Pictures
from snugfit.device_and_budget import Resources, Say
from snugfit.errors import UsageError
from snugfit.inference.loaded_model import LoadedModel
from snugfit.models import export, model_files, processors, vision
from snugfit.models.model_reference import ModelReference
from snugfit.options.inference import InferenceOptions, PredictOptions
from snugfit.options.model_and_data import CommonOptions
from snugfit.tasks.chat_options import chat_for
from snugfit.tasks.language_base import fields_for


def has_images(data: DataFiles | None) -> bool:
    for row in data.surveyed_rows() if data and not data.is_text else ():
        with suppress(RowError):
            if image_rows.has_images(row):
                return True
    return False


def processor_for(reference: ModelReference, chat: ChatOptions, size: int | None = None) -> Any:
    """Its tokenizer has its chat template. An adapter for text has no processor of its own."""
    is_own = bool(export.pack_processor(reference.tokenizer))
    processor = processors.load_processor(reference.tokenizer if is_own else reference.whole)
    if not hasattr(processor, "image_processor"):
        raise UsageError(
            f"{reference.name} has no processor for images. Save the model's own beside it."
        )
    tokenizer = processor.tokenizer
    tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    processor.chat_template = chat.installed_in(tokenizer).chat_template
    if not processor.chat_template:
        raise UsageError(f"{reference.name} has no chat template. Give one with --chat-template.")
    if size:
        _limit_size(processor.image_processor, size, reference.name)
    return processor


def _limit_size(processor: Any, size: int, name: str) -> None:
    """Where a processor has two edges, they are the fewest and the most pixels of an image."""
    sizes = {key: side for key, side in dict(processor.size or {}).items() if side}
    if sizes.keys() == {"longest_edge"}:
        processor.size.longest_edge = size
        tile = dict(getattr(processor, "max_image_size", None) or {}).get("longest_edge")
        if tile and size <= tile:
            processor.do_image_splitting = False
    elif sizes.keys() == {"longest_edge", "shortest_edge"} and hasattr(processor, "merge_size"):
        processor.size.longest_edge = size**2
        processor.size.shortest_edge = min(sizes["shortest_edge"], size**2)
    else:
        raise UsageError(f"The tower of {name} takes images of one size. Leave out --image-size.")


def readers_for(
    processor: Any,
    chat: ChatOptions,
    config: Any,
    options: CommonOptions,
    resources: Resources,
    length: int,
) -> tuple[Pictures, RowEncoder]:
    media = MediaFiles(options.scratch, options.media_folder, options.fetch_urls)
    writer, image_id = chat.writer(processor.tokenizer), vision.image_id_of(config)
    assert writer
    assert image_id is not None
    decoder = ImageDecoder(resources.on_host.budget_bytes)
    encoder = RowEncoder(processor.tokenizer, length, writer)
    return Pictures(processor, writer, media, decoder, image_id), encoder


def readers_of(
    model: LoadedModel, options: InferenceOptions, length: int | None
) -> tuple[Pictures, RowEncoder]:
    chat = chat_for(options, model.reference, model.config)
    processor = processor_for(model.reference, chat, options.image_size)
    length = length or model_files.longest_input(model.config) or 2**17
    return readers_for(processor, chat, model.config, options, model.resources, length)


def prompts_of(
    model: LoadedModel, options: PredictOptions, say: Say
) -> Iterator[tuple[Prompt, list[Any], Path]]:
    """Yields each prompt with its images, and the folder that their paths start from."""
    file = options.file
    data = DataFiles.at(file, options.reading, held_out=True) if file and str(file) != "-" else None
    data = None if data and data.is_text else data
    if options.inputs or data is None:
        for prompt in read_prompts(
            options.inputs, None if data else file, options.reading, lambda _: Fields(), say
        ):
            marked = image_rows.without_images({"prompt": prompt.text})[0]["prompt"]
            *earlier, last = prompt.talk.messages
            talk = prompt.talk.with_messages([*earlier, replace(last, content=marked)])
            yield replace(prompt, talk=talk), list(options.image), Path()
    if data is None:
        return
    row_log, fields = data.row_log(), fields_for(model, options, data)
    for row in data.rows():
        with row_log.guarding(row.place):
            marked, cells = image_rows.without_images(row.fields)
            given = cells or [str(Path(name).absolute()) for name in options.image]
            yield (
                Prompt(str(row.place), read_question(marked, fields)),
                given,
                row.place.path.parent,
            )
    if remarks := row_log.remarks(""):
        say(f"Inputs:{remarks}")
