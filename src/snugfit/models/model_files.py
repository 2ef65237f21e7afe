"""Finds a model's configuration, tokenizer and weights files, on the hub or in a folder."""

import copy
import errno
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import file_exists, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError

from snugfit.errors import SnugfitError, SnugfitWarning, UsageError
from snugfit.models import hub_connection, prequantized
from snugfit.models.gguf_format import configuration as gguf_configuration
from snugfit.models.gguf_format.header import GgufHeader, read_header, shard_names
from snugfit.models.gguf_format.vocabulary import tokenizer_from
from snugfit.paths import ADAPTER_NAME, QUANTIZED_WEIGHTS_NAME

_WEIGHTS = "model.safetensors"
PICKLE_NAME, _INDEX = "pytorch_model.bin", ".index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)
_IMPLEMENTATIONS = {"attn_implementation", "experts_implementation"}
_MAPPINGS = {
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForSequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "AutoModelForImageClassification": "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING",
    "AutoModelForTokenClassification": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForSpeechSeq2Seq": "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING",
    "AutoModelForCTC": "MODEL_FOR_CTC_MAPPING",
    "AutoModel": "MODEL_MAPPING",
}

TRUSTS_REMOTE_CODE = ContextVar("trusts_remote_code", default=False)
"""Whether code that comes with a model may run. Only the user's own request sets it."""


@dataclass(frozen=True)
class Source:
    """A hub name, a folder, or a GGUF file: its path, or `owner/repository/file.gguf`."""

    name: str
    revision: str | None = None

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Source":
        return cls(str(record["name"]), record["revision"] and str(record["revision"]))

    @property
    def options(self) -> dict[str, Any]:
        return {
            "revision": self.revision,
            "trust_remote_code": TRUSTS_REMOTE_CODE.get(),
            "local_files_only": not (Path(self.name).is_dir() or hub_connection.reaches_hub()),
        }

    @property
    def is_gguf(self) -> bool:
        return self.name.lower().endswith(".gguf") and not Path(self.name).is_dir()

    def can_fetch(self) -> bool:
        return not Path(self.name).is_dir() and hub_connection.reaches_hub()


@contextmanager
def opening(source: Source, what: str) -> Iterator[None]:
    """Turn any error of the Hugging Face libraries into a `UsageError` with advice."""
    try:
        yield
    except SnugfitError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error) and not TRUSTS_REMOTE_CODE.get():
            raise UsageError(
                f"{source.name} comes with code of its own, which is run only if you ask. If you "
                "trust it, add --trust-remote-code, or in Python trust_remote_code=True."
            ) from error
        # The libraries raise errors of every kind for a file that is not what they expect.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        advice = "Check the name, your connection and, for a gated model, `hf auth login`."
        if isinstance(error, OSError) and error.errno in _CANNOT_WRITE:
            advice = "Downloads need a folder with room that you may write to: name one in HF_HOME."
        if "torchvision" in str(error).lower():
            advice = "Run `pip install torchvision`."
        elif Path(source.name).is_file():
            advice = "The file may be damaged: fetch it again."
        elif Path(source.name).exists():
            kind = "adapter" if what == "adapter" else "model"
            advice = f"The folder must hold a whole {kind}, as save_pretrained writes it."
        raise UsageError(f"Cannot open the {what} of {source.name}: {reason}. {advice}") from error


def load_config(source: Source, **changes: Any) -> Any:
    if header := gguf_header(source):
        with opening(source, "configuration"):
            config = gguf_configuration.config_from(
                gguf_configuration.settings_of(header, source.name)
            )
            config, unused = type(config).from_dict(
                config.to_dict(), return_unused_kwargs=True, **changes
            )
    else:
        config, unused = _config_in_folder(source, changes)
    if unknown := sorted(changes.keys() & unused.keys() - _IMPLEMENTATIONS):
        raise UsageError(f"The configuration of {source.name} has no setting called {unknown[0]}.")
    for part in (config, config.get_text_config()):
        # snugfit decodes such weights itself, so to transformers they are plain.
        if settings := vars(part).pop("quantization_config", None):
            prequantized.require_supported(settings, source.name)
    return config


def _config_in_folder(source: Source, changes: Mapping[str, Any]) -> Any:
    path = Path(source.name)
    if path.is_file():
        raise UsageError(
            f"{path} is a file. MODEL comes first: a hub name, a model's folder or a .gguf file."
        )
    if not path.exists() and (source.name.startswith((".", "/", "~")) or len(path.parts) > 2):
        raise UsageError(f"The model folder {path} does not exist. Check the path.")
    if path.is_dir() and not (path / "config.json").exists():
        held = (
            "an adapter, not a whole model" if (path / ADAPTER_NAME).exists() else "no config.json"
        )
        advice = "Give a hub name, or a whole model's folder"
        if found := min(path.glob("*.gguf"), default=None):
            advice = f"To open a GGUF file, name it: {found}"
        raise UsageError(f"{path} holds {held}. {advice}.")
    with opening(source, "configuration"):
        return transformers.AutoConfig.from_pretrained(
            source.name, return_unused_kwargs=True, **source.options, **changes
        )


def gguf_files(source: Source) -> list[Path]:
    """The parts of a GGUF model, which are fetched if they are on the hub. Empty for any other."""
    if not source.is_gguf:
        return []
    names, parts = shard_names(source.name), Path(source.name).parts
    is_local = Path(source.name).exists() or Path(parts[0]).is_dir() or len(parts) < 3
    if is_local or not _HUB_NAME.fullmatch(repository := "/".join(parts[:2])):
        paths = [path if (path := Path(name)).is_file() else None for name in names]
    else:
        with opening(source, "weights"):
            own, inner = Source(repository, source.revision), len(repository) + 1
            paths = [file_of(own, n[inner:], False) or file_of(own, n[inner:], True) for n in names]
    if None in paths:
        missing = names[paths.index(None)]
        role = "" if missing == source.name else f", which is a part of {source.name},"
        raise UsageError(f"{missing}{role} was not found. Check the name, or fetch it.")
    return [*filter(None, paths)]


def gguf_header(source: Source) -> GgufHeader | None:
    paths = gguf_files(source)
    return _header_of(*((path, path.stat().st_ctime_ns) for path in paths)) if paths else None


@lru_cache(maxsize=2)
def _header_of(*stamped: tuple[Path, int]) -> GgufHeader:
    return read_header([path for path, _ in stamped])


def quantization_of(source: Source) -> prequantized.Settings:
    """How another tool has quantized the model, if config.json says so."""
    raw = raw_config(source)
    found = (part.get("quantization_config") for part in (raw, raw.get("text_config") or {}))
    return dict(next(filter(None, found), {}))


def raw_config(source: Source) -> dict[str, Any]:
    """Return config.json as written, which does not depend on the release of transformers."""
    load_config(source)
    if header := gguf_header(source):
        return gguf_configuration.settings_of(header, source.name)
    with opening(source, "configuration"):
        path = file_of(source, "config.json", fetch=False)
        assert path is not None
        return dict(json.loads(path.read_bytes()))


def with_defaults(raw: Mapping[str, Any]) -> dict[str, Any]:
    if raw.get("auto_map") and raw.get("model_type") not in transformers.CONFIG_MAPPING:
        return dict(raw)
    with opening(Source(str(raw.get("model_type"))), "configuration"):
        config = transformers.AutoConfig.for_model(**copy.deepcopy(dict(raw)))
        return dict(json.loads(config.to_json_string(use_diff=False)))


def pinned(source: Source) -> Source:
    """Name the same files in a way that survives a change of directory or a new hub commit."""
    if Path(source.name).is_dir():
        return Source(str(Path(source.name).resolve()))
    if paths := gguf_files(source):
        if Path(source.name).exists():
            return Source(str(Path(source.name).parent.resolve() / Path(source.name).name))
        return Source(source.name, paths[0].parents[len(Path(source.name).parts) - 3].name)
    load_config(source)
    path = file_of(source, "config.json", fetch=False)
    return Source(source.name, path.parent.name if path else source.revision)


def adapter_base(source: Source, moved_to: str | None = None) -> Source | None:
    """Return the base model if the source is an adapter, and otherwise None."""
    if not Path(source.name).is_dir() and not _HUB_NAME.fullmatch(source.name):
        return None
    try:
        is_whole = _has_weights(source, fetch=False)
        path = file_of(source, ADAPTER_NAME, fetch=not is_whole)
        # Many adapters are saved with their base's config.json.
        if path and not is_whole and file_of(source, "config.json", fetch=True):
            is_whole = _has_weights(source, fetch=True)
    except (OSError, ValueError, HfHubHTTPError):
        # The caller then opens the source as a whole model, which reports what is wrong.
        return None
    if path is None:
        return None
    if is_whole:
        warnings.warn(
            f"{source.name} holds a whole model, so the adapter beside it is left out. To use "
            "the adapter, put its files in a folder of their own.",
            SnugfitWarning,
            stacklevel=2,
        )
        return None
    with opening(source, "adapter"):
        record = json.loads(path.read_bytes())
        name = record.get("base_model_name_or_path")
    if record.get("megatron_config"):
        raise UsageError(f"{path} has a megatron_config, with which PEFT would import other code.")
    if moved_to is not None:
        return Source(moved_to)
    if not isinstance(name, str) or not name or Path(name, ADAPTER_NAME).exists():
        raise UsageError(f"{path} names no whole model as its base. Name one with --base.")
    return Source(name, record.get("revision"))


def _has_weights(source: Source, fetch: bool) -> bool:
    """Look for a whole model's weights. `fetch` asks the hub, but downloads nothing."""
    names = [name + end for name in (_WEIGHTS, PICKLE_NAME) for end in ("", _INDEX)]
    names.append(QUANTIZED_WEIGHTS_NAME)
    if fetch and source.can_fetch():
        # If the hub refuses, only files that are already downloaded can be opened.
        with suppress(Exception):
            return any(file_exists(source.name, name, revision=source.revision) for name in names)
    return any(file_of(source, name, fetch=False) for name in names)


def has_tokenizer(source: Source) -> bool:
    with opening(source, "tokenizer"):
        return source.is_gguf or file_of(source, "tokenizer_config.json", fetch=True) is not None


def has_image_processor(source: Source) -> bool:
    with opening(source, "image processor"):
        return file_of(source, "preprocessor_config.json", fetch=True) is not None


def longest_input(config: Any) -> int | None:
    """None if there is no limit, for which XLNet has -1."""
    longest = getattr(config.get_text_config(), "max_position_embeddings", None)
    return longest if longest and longest > 0 else None


def width_of(config: Any) -> int | None:
    """Return the last hidden size, or None for a model with no layer norms, such as a ResNet."""
    stages = getattr(config, "hidden_sizes", None) if hasattr(config, "layer_norm_eps") else None
    return getattr(config.get_text_config(), "hidden_size", stages[-1] if stages else None)


def has_class(config: Any, auto_class: Any) -> bool:
    """Whether transformers, or the model's own code if trusted, has this class for the model."""
    name = auto_class.__name__
    is_own = TRUSTS_REMOTE_CODE.get() and name in (getattr(config, "auto_map", None) or ())
    return is_own or type(config) in getattr(transformers, _MAPPINGS[name])


def is_causal(config: Any) -> bool:
    # An encoder can be given a language-model head, but it would see the answers.
    masked = has_class(config, transformers.AutoModelForMaskedLM)
    if config.is_encoder_decoder or (masked and not getattr(config, "is_decoder", False)):
        return False
    return has_class(config, transformers.AutoModelForCausalLM)


def require_causal(source: Source, config: Any) -> None:
    if not is_causal(config):
        raise UsageError(
            f"{source.name} is a {config.model_type} model, and only a causal language model "
            "can continue a text. Train it for another task, or use the library from Python."
        )


def load_tokenizer(source: Source, **changes: Any) -> Any:
    with opening(source, "tokenizer"):
        if paths := gguf_files(source):
            return tokenizer_from(read_header(paths, with_strings=True).metadata, source.name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source.name, **source.options, **changes
        )
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise UsageError(f"{source.name} has no tokenizer files. Save its tokenizer beside it.")
    return tokenizer


def has_weights_here(source: Source) -> bool:
    return source.is_gguf or bool(
        weight_files(source, False) or weight_files(source, False, PICKLE_NAME)
    )


def is_quantized(source: Source) -> bool:
    """Whether snugfit quantized the model. For a hub model, only downloaded files count."""
    return [path.name for path in weight_files(source, fetch=False)] == [QUANTIZED_WEIGHTS_NAME]


def weight_files(source: Source, fetch: bool, single: str = _WEIGHTS) -> list[Path]:
    """Find `single` or its shards, and any extra files, or else a quantized model's file.

    Unless `fetch`, the list is empty if any of the files is not downloaded.
    """
    with opening(source, "weights"):
        named, extras = _named_weights(source, fetch) if single == _WEIGHTS else (None, ())
        first = named.removesuffix(_INDEX) if named else single
        if first == (named or single) and file_of(source, first, fetch):
            names = [first]
        elif index := file_of(source, first + _INDEX, fetch):
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        else:
            packed = single == _WEIGHTS and file_of(source, QUANTIZED_WEIGHTS_NAME, fetch)
            return [packed] if packed else []
        names += [name for name in extras if name not in names and file_of(source, name, fetch)]
        shards = [file_of(source, name, fetch) for name in names]
    if None in shards and fetch:
        raise UsageError(
            f"{source.name} lacks {names[shards.index(None)]}, which its index names. Fetch it."
        )
    return [] if None in shards else list(filter(None, shards))


def _named_weights(source: Source, fetch: bool) -> tuple[str | None, tuple[str, ...]]:
    """Return the file that transformers reads in place of the usual one, and any extra files."""
    path = file_of(source, "config.json", fetch=False) or file_of(source, "config.json", fetch)
    raw = json.loads(path.read_bytes()) if path else {}
    named, kind = raw.get("transformers_weights"), str(raw.get("model_type"))
    if named and (Path(named).is_absolute() or ".." in Path(named).parts):
        raise ValueError(f"transformers_weights names {named!r}, which is outside its folder")
    if kind not in transformers.CONFIG_MAPPING:
        return named, ()
    return named, getattr(transformers.CONFIG_MAPPING[kind], "extra_files", ())


def _is_known_absent(source: Source, name: str) -> bool:
    """Whether the hub's cache notes the file as missing, which saves asking the hub again."""
    cached = partial(try_to_load_from_cache, source.name, revision=source.revision)
    # Fetching a configuration is what notices that a branch has moved on.
    is_opened = any(isinstance(cached(own), str) for own in ("config.json", ADAPTER_NAME))
    return is_opened and not isinstance(cached(name), str | None)


def file_of(source: Source, name: str, fetch: bool) -> Path | None:
    if source.is_gguf or Path(source.name).is_dir():
        return Path(source.name, name) if Path(source.name, name).is_file() else None
    if fetch and _is_known_absent(source, name):
        return None
    fetch = fetch and source.can_fetch()
    try:
        return Path(
            hf_hub_download(source.name, name, revision=source.revision, local_files_only=not fetch)
        )
    except (EntryNotFoundError, LocalEntryNotFoundError):
        return None
