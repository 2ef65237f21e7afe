"""Turns transcripts into a speech model's labels: Whisper's tokens, or a CTC model's letters."""

import json
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from snugfit.data.rows import UnusableRow
from snugfit.data.speech_examples import Transcripts, too_many_tokens, whole_seconds
from snugfit.models import model_files
from snugfit.models.model_files import Source
from snugfit.paths import GENERATION_NAME

# No CTC model gives more labels than this for a second of sound.
_LABELS_IN_A_SECOND = 50


@dataclass(frozen=True)
class WhisperTokens:
    """A model for English alone has no `languages`. The `suppressed` are never written."""

    languages: dict[str, int]
    opening: tuple[int, ...]
    suppressed: tuple[int, ...]

    @classmethod
    def of(cls, source: Source, tokenizer: Any) -> "WhisperTokens":
        with model_files.opening(source, "generation settings"):
            path = model_files.file_of(source, GENERATION_NAME, fetch=True)
            settings = json.loads(path.read_bytes()) if path else {}
            listed = settings.get("lang_to_id", {}) if settings.get("is_multilingual") else {}
        names = ["<|transcribe|>", "<|notimestamps|>"] if listed else ["<|notimestamps|>"]
        return cls(
            {name.strip("<|>"): number for name, number in listed.items()},
            tuple(tokenizer.convert_tokens_to_ids(names)),
            tuple(settings.get("suppress_tokens") or ()),
        )

    def language_token(self, name: str) -> int | None:
        """Takes a code, a locale such as pt-BR, or a name in English."""
        name = name.strip().lower()
        code = TO_LANGUAGE_CODE.get(name, name.replace("_", "-").partition("-")[0])
        if code not in (self.languages or {"en"}):
            known = "a code such as en or fr" if self.languages else "English, or another model"
            raise UnusableRow(f"the model does not know the language {name[:40]!r}. Use {known}.")
        return self.languages.get(code)

    def transcripts(self, tokenizer: Any, most_tokens: int) -> Transcripts:
        def encode(text: str, _seconds: float) -> tuple[list[int], int]:
            # Whisper was trained to begin with a space.
            found = tokenizer(f" {text}", add_special_tokens=False, split_special_tokens=True)
            ids = [*found["input_ids"], tokenizer.eos_token_id]
            if (length := len(ids) + len(self.opening) + bool(self.languages)) > most_tokens:
                raise too_many_tokens(length, most_tokens)
            return ids, length

        return Transcripts(encode, self.language_token)


def ctc_transcripts(tokenizer: Any) -> Transcripts:
    """A transcript takes the case of the vocabulary, and loses the signs that it lacks."""
    letters = "".join(token for token in tokenizer.get_vocab() if len(token) == 1)
    case = str.upper if letters.isupper() else str.lower if letters.islower() else str
    unknown = Counter[str]()

    def encode(text: str, seconds: float) -> tuple[list[int], int]:
        signs = {sign for sign in case(text) if not sign.isspace()}
        lacking = {
            s
            for s in signs
            if tokenizer.unk_token_id in tokenizer.encode(s, add_special_tokens=False)
        }
        kept = case(text).replace("-", " ") if "-" in lacking else case(text)
        words = "".join(sign for sign in kept if sign not in lacking).split()
        if 2 * len("".join(words)) < sum(map(str.isalnum, text)) or not words:
            raise UnusableRow(
                "the model's vocabulary lacks most of its transcript's letters. Choose a model for "
                "this language, or one with no vocabulary, which then gets the data's."
            )
        unknown.update(filter(str.isalnum, lacking))
        ids = tokenizer.encode(" ".join(words), add_special_tokens=False)
        if len(ids) > (most := int(seconds * _LABELS_IN_A_SECOND)):
            raise too_many_tokens(len(ids), most)
        return ids, whole_seconds(seconds)

    return Transcripts(encode, unknown=unknown)


def new_ctc_tokenizer(texts: Iterable[str]) -> Any:
    """Has the letters of the texts, in lower case, for a model that was only pretrained."""
    signs = {sign for text in texts for sign in text.lower()}
    letters = sorted(s for s in signs if s == "'" or unicodedata.category(s)[0] in "LMN")
    vocabulary = {
        name: n for n, name in enumerate(["<pad>", "<s>", "</s>", "<unk>", "|", *letters])
    }
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "vocab.json")).write_text(json.dumps(vocabulary), encoding="utf-8")
        return transformers.Wav2Vec2CTCTokenizer(str(path))
