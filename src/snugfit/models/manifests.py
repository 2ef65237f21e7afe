"""Reads and writes a result's manifest: its base model, and the checksum of each of its files."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import NoneType
from typing import Any

from snugfit import system
from snugfit.checkpoint import versioned_json
from snugfit.errors import ContractError, DamageError
from snugfit.models import model_files
from snugfit.models.model_files import Source
from snugfit.models.quantized_files import origin_of
from snugfit.paths import MANIFEST_NAME
from snugfit.weights.fingerprints import digest_of, indented_lines
from snugfit.weights.safetensors_io import open_tensors

FORMAT = versioned_json.JsonFormat("snugfit result", 1)
_USAGE: dict[str, Any] = {
    **dict.fromkeys(["layout", "precision", "task", "loss", "language"], str | None),
    **dict.fromkeys(["max_length", "pad_id", "letters"], int | None),
    **dict.fromkeys(["labels", "stops"], list),
    **dict.fromkeys(["template_options", "reference"], dict),
    **dict.fromkeys(["spread", "beta"], int | float),
}

# These configuration keys do not affect what a model computes.
_INCIDENTAL = {"transformers_version", "use_cache", "dtype", "torch_dtype", "architectures"}


@dataclass(frozen=True)
class BaseFingerprint:
    """Identifies a model by its configuration and a digest of each tensor, or of each pickle.

    A quantized model has the `origin` that it was made from, if that is known.
    """

    name: str
    revision: str | None
    config: Mapping[str, Any]
    tensors: Mapping[str, str]
    origin: Source | None = None

    @classmethod
    def of(cls, source: Source) -> "BaseFingerprint":
        """Read and hash every weight, a piece at a time."""
        config = _essential(model_files.raw_config(source))
        tensors = {
            name: digest_of(stored, stored.dtype)
            for path in model_files.weight_files(source, fetch=True)
            for name, stored in open_tensors(path).items()
        }
        if header := model_files.gguf_header(source):
            tensors = {n: digest_of(t.stored, t.stored.dtype) for n, t in header.tensors.items()}
        if not tensors:
            pickled = model_files.weight_files(source, fetch=True, single=model_files.PICKLE_NAME)
            tensors = {
                path.name: versioned_json.describe_file(path)["checksum"] for path in pickled
            }
        origin = origin_of(source) if model_files.is_quantized(source) else None
        return cls(source.name, source.revision, config, tensors, origin)

    @property
    def source(self) -> Source:
        return Source(self.name, self.revision)

    def require(self, source: Source, result: str) -> None:
        found = BaseFingerprint.of(source)
        lines = list(config_differences(self.config, found.config))
        lines += [
            f"{name} {'has other values' if name in found.tensors else 'is missing'}"
            for name, digest in self.tensors.items()
            if found.tensors.get(name) != digest
        ]
        if lines:
            raise ContractError(
                f"{source.name} is not the model that {result} was trained on:\n"
                f"{indented_lines(lines)}"
                f"It was trained on {self.name}, as that was then. Name a copy of that with --base."
            )


def config_differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    """Compare with the defaults filled in, so that saving a model again makes no difference."""
    if then != now:
        then, now = (_essential(model_files.with_defaults(config)) for config in (then, now))
    for key in sorted(then.keys() | now.keys()):
        if then.get(key) != now.get(key):
            yield f"{key} is {now.get(key)!r} in its configuration, and was {then.get(key)!r}"


def _essential(config: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in config.items() if k not in _INCIDENTAL and not k.startswith("_")}


@dataclass(frozen=True)
class Manifest:
    """A whole model has no `base`. `usage` says how data was read, so that inference matches.

    A result that is a run's best step, and not its last, has that `last_step` too.
    """

    base: BaseFingerprint | None = None
    step: int | None = None
    usage: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    last_step: int | None = None

    def record(self) -> dict[str, Any]:
        return {k: v for k, v in asdict(self).items() if k != "last_step" or v is not None}


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """List every file of the folder in the manifest, and flush each to disk."""
    files = {}
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        files[path.relative_to(folder).as_posix()] = versioned_json.describe_file(path)
        system.flush(path)
    FORMAT.write(folder / MANIFEST_NAME, manifest.record() | {"files": files}, indent=1)


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST_NAME
    if not path.exists():
        return None
    record = FORMAT.read(path)
    with versioned_json.parsing(path):
        if outside := [name for name in record["files"] if not versioned_json.is_inside(name)]:
            raise DamageError(f"{path} names {outside[0]!r}, which is outside its folder")
        base = None
        if found := record["base"]:
            source = Source.from_record(found)
            config, tensors = dict(found["config"]), dict(found["tensors"])
            origin = found.get("origin") and Source.from_record(found["origin"])
            base = BaseFingerprint(source.name, source.revision, config, tensors, origin)
        step, last = (
            None if n is None else int(n) for n in (record["step"], record.get("last_step"))
        )
        files = {
            name: {"bytes": int(f["bytes"]), "checksum": f["checksum"]}
            for name, f in record["files"].items()
        }
        return Manifest(base, step, _checked(dict(record["usage"])), files, last)


def _checked(usage: dict[str, Any]) -> dict[str, Any]:
    for key, given in usage.items():
        kinds = (str, NoneType) if key.endswith("_field") else _USAGE.get(key, object)
        if not isinstance(given, kinds) or (key in _USAGE and isinstance(given, bool)):
            raise TypeError(f"its {key} is {given!r}")
    if labels := usage.get("labels"):
        is_task = isinstance(usage["task"], str)
        if not (is_task and "pad_id" in usage and all(isinstance(name, str) for name in labels)):
            raise ValueError("its task and labels are not a classifier's")
    return usage


def damage_in(folder: Path, manifest: Manifest) -> dict[str, str]:
    """Map the name of each damaged file to what is wrong with it."""
    found = {}
    for name, described in manifest.files.items():
        try:
            versioned_json.check_file(folder / name, described)
        except DamageError as error:
            found[name] = str(error)
    return found


def intact_manifest(folder: Path) -> Manifest | None:
    """None if the folder has no manifest, or if that or any file that it lists is damaged."""
    with suppress(DamageError):
        if (manifest := read_manifest(folder)) and not damage_in(folder, manifest):
            return manifest
    return None
