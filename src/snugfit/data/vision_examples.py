"""Conversations with images, as a vision-language model's own processor writes them."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image

from snugfit import system
from snugfit.data import field_detection, image_rows
from snugfit.data.batches import IGNORED, Batch, fitting_length
from snugfit.data.causal_examples import prompt_key, split_at_answer
from snugfit.data.chat.formatter import ChatFormatter
from snugfit.data.conversations import IMAGE_MARK, Conversation, Message
from snugfit.data.dataset_files import DataFiles
from snugfit.data.field_detection import Fields
from snugfit.data.image_inputs import ImageDecoder, ImageError
from snugfit.data.media import MediaFiles
from snugfit.data.records import Record, Records, RecordStore
from snugfit.data.rows import Row, RowError, UnusableRow, plain
from snugfit.data.tokenization import RowEncoder
from snugfit.errors import UsageError
from snugfit.sizes import counted

# A processor's tensors of up to so many numbers say how the images are laid out.
_MOST_LAYOUT_NUMBERS, _SIZES_KEPT = 256, 1024
# Resizing, rescaling and normalizing each copy the pixels.
_COPIES_OF_PIXELS = 4
# The tokens next to an image may merge with those that the processor puts around it.
_MERGED_TOKENS = 2


class _BySize:
    """An image processor that gives no pixels, and so need not process two images of one size."""

    def __init__(self, processor: Any) -> None:
        self._processor, self._known, self.pixel_bytes = processor, dict[str, Any](), 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._processor, name)

    def __call__(self, images: Any, *args: Any, **options: Any) -> Any:
        if (key := repr(_sizes_in(images))) not in self._known:
            if len(self._known) == _SIZES_KEPT:
                self._known.clear()
            self._known[key] = found = self._processor(images, *args, **options)
            for name, tensor in found.items():
                if torch.is_tensor(tensor) and tensor.numel() > _MOST_LAYOUT_NUMBERS:
                    self.pixel_bytes = max(self.pixel_bytes, tensor.nbytes)
                    found[name] = tensor.new_zeros(()).expand(tensor.shape)
        return type(self._known[key])(dict(self._known[key]))


def _sizes_in(images: Any) -> Any:
    return [*map(_sizes_in, images)] if isinstance(images, list | tuple) else images.size


class Pictures:
    """Makes a record of a conversation and its images, and their pixels when they are used."""

    def __init__(
        self,
        processor: Any,
        writer: ChatFormatter,
        media: MediaFiles,
        decoder: ImageDecoder,
        image_id: int,
    ) -> None:
        self.image_id, self.media = image_id, media
        self._processor, self._decoder = processor, decoder
        self._laying_out = copy.copy(processor)
        self._laying_out.image_processor = self._by_size = _BySize(processor.image_processor)
        self.tokenizer = tokenizer = processor.tokenizer
        self._lone_text, bare = (
            writer.question(Conversation((Message("user", f"{mark}a"),)))
            for mark in (IMAGE_MARK, "")
        )
        # The special tokens that the template writes for an image, before the processor adds more.
        with_image, without = (set(tokenizer.encode(text)) for text in (self._lone_text, bare))
        self.mark_ids = (with_image - without) & tokenizer.added_tokens_decoder.keys()

    @property
    def making_bytes(self) -> int:
        return self._decoder.making_bytes + _COPIES_OF_PIXELS * self._by_size.pixel_bytes

    def add(self, cells: Sequence[Any], beside: Path) -> tuple[list[list[int]], list[Image.Image]]:
        """Returns each image's number, hash and size, and a blank of that size."""
        entries, blanks = [], []
        for cell in cells:
            number, key = self.media.add(cell, beside)
            size = self.image(number).size
            entries.append([number, key, *size])
            blanks.append(Image.new("RGB", size, None))
        return entries, blanks

    def image(self, number: int) -> Image.Image:
        with self.media.opened(number) as file:
            try:
                return self._decoder.decoded(file)
            except ImageError as error:
                raise RowError(
                    f"cannot read the image {self.media.title(number)}: {error}"
                ) from None

    def record(self, text: str, entries: list[list[int]], blanks: list[Image.Image]) -> Record:
        """The `ids` with all the images' tokens, other inputs `by_token`, and those of `layout`."""
        found = self.processed(text, blanks, self._laying_out)
        ids = found.pop("input_ids")
        found.pop("attention_mask", None)
        found.pop("labels", None)
        by_token = {name: t[0].tolist() for name, t in found.items() if t.shape == ids.shape}
        small = (item for item in found.items() if item[1].numel() <= _MOST_LAYOUT_NUMBERS)
        layout = {name: t.tolist() for name, t in small if name not in by_token}
        return {"ids": ids[0].tolist(), "images": entries, "by_token": by_token, "layout": layout}

    def processed(self, text: str, images: Sequence[Image.Image], processor: Any = None) -> Batch:
        options = {"add_special_tokens": False, "return_tensors": "pt"}
        try:
            found = (processor or self._processor)(
                text=[text], images=[images] if images else None, **options
            )
        except (ValueError, IndexError, StopIteration) as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")[:200]
            raise RowError(
                f"the model's processor refuses it: {reason}. Check its images and their marks."
            ) from None
        return {name: tensor for name, tensor in found.items() if torch.is_tensor(tensor)}

    def alone(self, image: Image.Image) -> Batch:
        """The inputs of a prompt that has only this image."""
        return self.processed(self._lone_text, [image])

    def blank(self, size: tuple[int, int]) -> Batch:
        """For planning, so no plan has left room for the processor yet."""
        system.drop_library_pages()
        system.trim_heap()
        return self.alone(Image.new("RGB", size, "gray"))

    def lone_record(self, size: tuple[int, int]) -> Record:
        return self.record(self._lone_text, [], [Image.new("RGB", size, None)])


@dataclass(frozen=True, eq=False)
class VisionExamples(Records):
    """`inputs` gives the model's inputs for each of a record's tokens. It is set once that is open.

    `like` is what it gives for some record.
    """

    pictures: Pictures
    inputs: Callable[[Record], Batch] | None = None
    like: Batch = field(default_factory=dict)
    layout: str = "messages"
    stops: set[int] = field(default_factory=set)
    template_options: dict[str, Any] = field(default_factory=dict)

    def joined(self, other: Self) -> Self:
        """They were read with the same `pictures` and the same template."""
        return replace(super().joined(other), stops=self.stops | other.stops)

    @property
    def making_bytes(self) -> int:
        token_bytes = sum(tensor[0].nbytes for tensor in self.like.values())
        return self.pictures.making_bytes + 2 * token_bytes * max(self.store.lengths, default=0)

    def highest_id(self) -> int:
        """An image's token need not be in the vocabulary."""
        return 0 if self.store.highest_id == self.pictures.image_id else self.store.highest_id

    def last_answer(self, row: int) -> tuple[list[int], list[int]]:
        return split_at_answer(self[row]["ids"], self[row]["marks"])

    def labels_of(self, record: Record) -> torch.Tensor:
        return torch.tensor(record["ids"]).where(torch.tensor(record["marks"]) > 0, IGNORED)

    def batch(self, rows: Sequence[int], size: int, lengths: Sequence[int]) -> Batch:
        assert self.inputs
        batch = self.blank(size, fitting_length(lengths, int(self.lengths()[list(rows)].max())))
        batch["labels"].fill_(IGNORED)
        for place, record in enumerate(map(self.__getitem__, rows)):
            for name, tensor in (self.inputs(record) | {"labels": self.labels_of(record)}).items():
                batch[name][place, : len(tensor)] = tensor
        return batch

    def blank(self, size: int, length: int) -> Batch:
        batch = {name: t.new_zeros((size, length, *t.shape[1:])) for name, t in self.like.items()}
        return batch | {"labels": torch.zeros((size, length), dtype=torch.int64)}

    def inputs_of(self, row: int) -> Batch:
        """With the pixels, as the processor gives them."""
        record = self[row]
        found = self.pictures.processed(
            record["text"], [self.pictures.image(n) for n, *_ in record["images"]]
        )
        by_token = ("input_ids", *record["by_token"])
        kept = {name: t for name, t in found.items() if name not in ("attention_mask", "labels")}
        return kept | {name: found[name][:, : len(record["ids"])] for name in by_token}


@dataclass(frozen=True, eq=False)
class PixelExamples(VisionExamples):
    """For a tower that is trained, each example is a batch of its own, with its pixels."""

    def batch(self, rows: Sequence[int], size: int, lengths: Sequence[int]) -> Batch:
        (row,) = rows
        return self.inputs_of(row) | {"labels": self.labels_of(self[row])[None]}

    def blank(self, size: int, length: int) -> Batch:
        """An image's tokens must match its pixels, so this is the longest real example."""
        return self.batch([int(self.lengths().argmax())], 1, ())

    def batch_count(self, size: int) -> int:
        return size

    def work(self, rows: Sequence[int], size: int, longest: int) -> float:
        return self.token_count(rows) / int(self.lengths().max())


def read_vision(
    data: DataFiles, asked: Fields, pictures: Pictures, encoder: RowEncoder, limit: int | None
) -> tuple[VisionExamples, str]:
    """Also returns a summary."""
    if data.is_text:
        raise UsageError(f"{data.path} is plain text. Give conversations with images, as JSON.")
    # A processor's first image may take more than all that follows.
    system.drop_library_pages()
    store, most, image_count = RecordStore(data.reading.scratch), encoder.max_length, 0
    fields = {name: "" for name in data.usual_fields if plain(name) not in image_rows.FIELDS}
    head = [
        row._replace(content=fields) if isinstance(row.content, dict) else row for row in data.head
    ]
    layout = data.row_log().detected(head, lambda row: field_detection.detect(row, asked))

    def add(row: Row) -> bool:
        nonlocal image_count
        marked, cells = image_rows.without_images(row.fields)
        talk = field_detection.read_row(marked, layout)
        if isinstance(talk, str):
            # A text beside an image is its caption.
            talk = Conversation((Message("user"), Message("assistant", talk)))
        talk, before = image_rows.with_marks(talk, len(cells)), len(store)
        entries, blanks = pictures.add(cells, row.place.path.parent)
        key = entries[0][1] if entries else prompt_key(talk)
        for text, count, ids, narrow in _examples_of(talk, encoder):
            record = pictures.record(text, entries[:count], blanks[:count])
            marks = _aligned(ids, narrow, record["ids"], pictures)
            if pictures.image_id in record["ids"][most:]:
                raise UnusableRow(
                    f"its images do not fit in {most:,} tokens. Raise --max-length, or lower "
                    "--image-size."
                )
            if any(marks[1:most]):
                store.cut_count += len(marks) > most
                record["by_token"] = {name: own[:most] for name, own in record["by_token"].items()}
                record |= {"ids": record["ids"][:most], "marks": marks[:most], "text": text}
                store.add(record, key, record["ids"])
        image_count += len(cells)
        return len(store) > before

    used = (*layout.fields, *layout.optional, *image_rows.FIELDS)
    remarks = store.fill(data, add, f"no answer to learn within {most} tokens", used, limit)
    assert encoder.writer
    taught = (encoder.writer.taught_stops, dict(encoder.writer.usual_options))
    examples = replace(VisionExamples(store, pictures), stops=taught[0], template_options=taught[1])
    description = layout.describe(dict.fromkeys(map(plain, fields)))
    description += f", with {counted(image_count, 'image')}"
    return examples, store.summary(description, most) + remarks


def _examples_of(
    talk: Conversation, encoder: RowEncoder
) -> Iterator[tuple[str, int, list[int], list[bool]]]:
    """Yields each example's text, its number of images, and its ids and marks with one for each."""
    assert encoder.writer
    turns = [*encoder.writer.answers(talk)]
    ends = [n for n, message in enumerate(talk.messages) if message.is_answer]
    texts = {}
    for turn, end in zip(turns, ends, strict=True):
        count = sum(message.content.count(IMAGE_MARK) for message in talk.messages[:end])
        texts[len(encoder.ids_of(turn.context + turn.target))] = turn.context + turn.target, count
    for ids, marks in encoder.of_turns(turns):
        text, count = texts[min(texts, key=lambda length: abs(length - len(ids)))]
        yield text, count, ids, marks


def _aligned(
    ids: list[int], marks: Sequence[bool], wide: list[int], pictures: Pictures
) -> list[int]:
    """The marks for the `wide` ids. Each learned run is found with what leads up to it."""
    found, start, cursor = [0] * len(wide), 0, 0
    text = "".join(map(chr, wide))
    for is_learned, run in groupby(marks):
        end = start + len([*run])
        if is_learned:
            lead = max(
                (p for p in range(start) if ids[p] in pictures.mark_ids),
                default=-1 - _MERGED_TOKENS,
            )
            first = min(lead + 1 + _MERGED_TOKENS, start)
            if (place := text.find("".join(map(chr, ids[first:end])), cursor)) < 0:
                raise UnusableRow(
                    "the model's processor changes the tokens of its answer. Check its text."
                )
            cursor = place
            found[place + start - first : place + end - first] = [1] * (end - start)
        start = end
    return found
