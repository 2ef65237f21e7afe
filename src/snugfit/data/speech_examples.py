"""Clips with their transcripts. A clip stays in its file, and is decoded for each batch."""

import io
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import signal

from snugfit.data.batches import COUNTED, IGNORED, Batch, fitting_length
from snugfit.data.column_detection import cell_of
from snugfit.data.dataset_files import DataFiles, splits_of
from snugfit.data.field_detection import filled
from snugfit.data.formats.files import ReadOptions
from snugfit.data.media import MediaFiles
from snugfit.data.records import Records, RecordStore, field_among
from snugfit.data.rows import Row, RowError, UnusableRow, as_text
from snugfit.errors import needing

CLIPS = (
    *("audio", "file_name", "filename", "file name", "audio_filepath", "audio_path"),
    *("path", "file", "wav"),
)
TRANSCRIPTS = ("text", "transcription", "transcript", "sentence", "normalized_text")
SUFFIXES = frozenset({".wav", ".flac", ".mp3", ".ogg", ".opus", ".oga", ".aiff"})
_HIGHEST_RATE, _SHORTEST_SECONDS, _BLOCK_FRAMES = 384_000, 0.1, 2**16
# A clip's samples are held as they are read, joined, filtered and normalized.
_BYTES_FOR_A_SAMPLE = 16
# Whisper's spectrogram of one clip, as it is computed.
_FEATURE_BYTES = 12 * 2**20


class Clips:
    """Decodes to one channel at the model's `rate`, and refuses a clip of over `most_seconds`."""

    def __init__(self, media: MediaFiles, rate: int, most_seconds: int) -> None:
        with needing("soundfile", "Sound files"):
            import soundfile

        self.media, self.rate, self.most_seconds = media, rate, most_seconds
        self.making_bytes, self._library = 0, soundfile

    def add(self, cell: Any, beside: Path) -> tuple[int, int, float]:
        """Returns the clip's number, a hash of its file, and its seconds."""
        if isinstance(cell, Mapping) and "array" in cell and not cell.get("bytes"):
            cell = self._as_file(cell)
        number, key = self.media.add(cell, beside)
        found, rate = self._decoded(number)
        return number, key, -(-len(found) * self.rate // rate) / self.rate

    def samples(self, number: int) -> NDArray[np.float32]:
        found, rate = self._decoded(number)
        return signal.resample_poly(found, self.rate, rate) if rate != self.rate else found

    def _decoded(self, number: int) -> tuple[NDArray[np.float32], int]:
        title = f"the clip {self.media.title(number)}"
        try:
            with self.media.opened(number) as file, self._library.SoundFile(file) as sound:
                rate, seconds = sound.samplerate, sound.frames / sound.samplerate
                if seconds > self.most_seconds or rate > _HIGHEST_RATE:
                    raise RowError(
                        f"{title} has {seconds:,.1f} s at {rate:,} Hz, and this model takes up to "
                        f"{self.most_seconds} s. Cut it into shorter ones, with their transcripts."
                    )
                size = max(_BLOCK_FRAMES // sound.channels, 1)
                blocks = [b.mean(1) for b in sound.blocks(size, dtype="float32", always_2d=True)]
        except RuntimeError as error:
            reason = str(getattr(error, "error_string", error)).rstrip(".")
            raise RowError(
                f"cannot read {title}: {reason}. Save it as WAV, FLAC, MP3 or Ogg."
            ) from None
        found = np.concatenate([np.zeros(0, np.float32), *blocks])
        if len(found) < _SHORTEST_SECONDS * rate or not np.isfinite(found).all():
            raise RowError(f"{title} is empty or damaged. Record it again, or remove it.")
        self.making_bytes = max(self.making_bytes, _BYTES_FOR_A_SAMPLE * len(found))
        return found, rate

    def _as_file(self, cell: Mapping[str, Any]) -> bytes:
        try:
            samples, rate = np.asarray(cell["array"], np.float32), cell["sampling_rate"]
            self._library.write(file := io.BytesIO(), samples, rate, "FLOAT", format="WAV")
        except (KeyError, TypeError, ValueError, RuntimeError):
            raise RowError(
                "its clip must have an 'array' of numbers and a 'sampling_rate'."
            ) from None
        return file.getvalue()


@dataclass(frozen=True, eq=False)
class SpeechExamples(Records):
    """`extractor` turns samples into the model's inputs."""

    clips: Clips
    extractor: Any

    def highest_id(self) -> int:
        """The tokens are only labels, which are never looked up in a table of inputs."""
        return 0

    def features(self, samples: Sequence[NDArray[np.float32]], **padding: Any) -> Batch:
        found = self.extractor(
            samples, sampling_rate=self.clips.rate, return_tensors="pt", **padding
        )
        return dict(found)

    def samples_of(self, rows: Sequence[int]) -> list[NDArray[np.float32]]:
        return [self.clips.samples(self[row]["clip"]) for row in rows]

    def inputs_of(self, row: int) -> Batch:
        batch = self.batch([row], 1, [int(self.lengths()[row])])
        return {name: tensor for name, tensor in batch.items() if name != COUNTED}


@dataclass(frozen=True, eq=False)
class WhisperExamples(SpeechExamples):
    """Every clip is padded to the model's window, so a length is that of the labels.

    These begin with a token for the language, which by default is `language`, and with the
    `opening`. A model for English alone has no such token.
    """

    opening: tuple[int, ...] = ()
    language: int | None = None

    @property
    def making_bytes(self) -> int:
        return self.clips.making_bytes + _FEATURE_BYTES

    def prefix(self, row: int) -> list[int]:
        language = self[row]["language"] or self.language
        return [*([language] if language else []), *self.opening]

    def batch(self, rows: Sequence[int], size: int, lengths: Sequence[int]) -> Batch:
        texts = [self.prefix(row) + self[row]["ids"] for row in rows]
        batch = self.blank(size, fitting_length(lengths, max(map(len, texts))))
        batch["labels"].fill_(IGNORED)
        for place, (row, ids) in enumerate(zip(rows, texts, strict=True)):
            batch["input_features"][place] = self.features(self.samples_of([row]))[
                "input_features"
            ][0]
            batch["labels"][place, : len(ids)] = torch.tensor(ids)
        return batch

    def blank(self, size: int, length: int) -> Batch:
        features = torch.zeros(size, self.extractor.feature_size, self.extractor.nb_max_frames)
        return {"input_features": features, "labels": torch.zeros(size, length, dtype=torch.int64)}

    def work(self, rows: Sequence[int], size: int, longest: int) -> float:
        return 1.0


@dataclass(frozen=True, eq=False)
class CtcExamples(SpeechExamples):
    """A length is in seconds. Some models hear their padding, so that never depends on the budget:
    the clips that run together are padded to their next whole second, and no row is filled.
    """

    most_labels: int = 1

    def joined(self, other: Self) -> Self:
        return replace(super().joined(other), most_labels=max(self.most_labels, other.most_labels))

    @property
    def making_bytes(self) -> int:
        return 2 * self.clips.making_bytes

    def batch(self, rows: Sequence[int], size: int, lengths: Sequence[int]) -> Batch:
        labels = torch.full((len(rows), self.most_labels), IGNORED)
        for place, ids in enumerate(self[row]["ids"] for row in rows):
            labels[place, : len(ids)] = torch.tensor(ids, dtype=torch.int64)
        return self._batch_of(self.samples_of(rows), labels)

    def blank(self, size: int, length: int) -> Batch:
        silence = np.zeros(length * self.clips.rate, np.float32)
        return self._batch_of(
            [silence] * size, torch.ones(size, self.most_labels, dtype=torch.int64)
        )

    def _batch_of(self, samples: Sequence[NDArray[np.float32]], labels: torch.Tensor) -> Batch:
        second = next(iter(self.features([np.zeros(self.clips.rate, np.float32)]).values())).shape[
            1
        ]
        inputs = self.features(samples, padding=True, pad_to_multiple_of=second)
        return inputs | {"labels": labels, COUNTED: torch.ones(len(labels))}


@dataclass
class Transcripts:
    """How a model's labels are made. `encode` raises `RowError`, and gives ids and their length."""

    encode: Callable[[str, float], tuple[list[int], int]]
    language_token: Callable[[str], int | None] = lambda _name: None
    unknown: Counter[str] = field(default_factory=Counter)


def speech_splits(path: Path, reading: ReadOptions) -> tuple[DataFiles, DataFiles | None]:
    """Where a folder has a metadata file, its other files are clips or notes."""

    def chosen(data: DataFiles) -> DataFiles:
        listed = tuple(file for file in data.files if file.name.startswith("metadata."))
        others = tuple(file for file in data.left_out if file.suffix.lower() not in SUFFIXES)
        return replace(data, files=listed or data.files, left_out=others)

    first, second = splits_of(path, reading)
    return chosen(first), second and chosen(second)


def transcript_field(data: DataFiles, asked: str | None) -> str:
    return field_among(data, asked, TRANSCRIPTS, "a transcript", "--text-field")


def read_speech(
    data: DataFiles, asked: str | None, clips: Clips, transcripts: Transcripts, limit: int | None
) -> tuple[RecordStore, str]:
    """Also returns a summary."""
    names = (field_among(data, None, CLIPS, "a clip", None), transcript_field(data, asked))
    store, total_seconds = RecordStore(data.reading.scratch), 0.0

    def add(row: Row) -> bool:
        nonlocal total_seconds
        cell_of(row.fields, names[1])
        given = filled(row.fields)
        if not (text := " ".join(as_text(given.get(names[1], ""), repr(names[1])).split())):
            return False
        number, key, seconds = clips.add(cell_of(row.fields, names[0]), row.place.path.parent)
        ids, length = transcripts.encode(text, seconds)
        language = "language" in given and transcripts.language_token(str(given["language"]))
        record = {
            "clip": number,
            "key": key,
            "text": text,
            "ids": ids,
            "language": language or None,
        }
        store.add(record, key, ids, length=length)
        total_seconds += seconds
        return True

    remarks = store.fill(data, add, "no transcript", (*names, "language"), limit)
    description = "clips in {!r} with transcripts in {!r}".format(*names)
    return store, store.summary(
        f"{description}, {total_seconds / 60:,.1f} minutes in all", None
    ) + remarks


def whole_seconds(seconds: float) -> int:
    return math.ceil(round(seconds, 6))


def too_many_tokens(count: int, most: int) -> UnusableRow:
    return UnusableRow(
        f"its transcript has {count:,} tokens, and the model can write {most:,} for this clip. "
        "Check that the two belong together."
    )
