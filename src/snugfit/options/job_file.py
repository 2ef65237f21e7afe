"""Reads options from a job file, which is YAML or JSON, or from the record of an earlier run."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from snugfit.errors import UsageError
from snugfit.options import spellings
from snugfit.sizes import MIB

_LARGEST_BYTES = 4 * MIB
_LORA = {"lora", "lora_alpha", "lora_dropout", "lora_targets", "dora", "rslora", "train_whole"}
# An option of one side, given beside a file, takes the place of the file's of the other side.
_RIVALS = (
    ({"steps"}, {"epochs"}),
    ({"full"}, {*_LORA, "quantize"}),
    ({"eval", "eval_split"}, {"holdout"}),
    ({"data"}, {"data_weights"}),
)


def read_job_file(path: Path, known: Collection[str], given: Collection[str]) -> dict[str, Any]:
    """The file's options by their `known` keys, less those that the `given` ones replace."""
    path = path / "run.json" if path.is_dir() else path
    record = _parsed(path)
    if record.get("format") == "snugfit run":
        record = {key: value for key, value in _of_run(record, path).items() if key in known}
    found: dict[str, Any] = {}
    for name, value in record.items():
        if (key := spellings.required(str(name), known, str(path))) in found:
            raise UsageError(f"{path} gives {key!r} twice, once as {name!r}. Remove one.")
        found[key] = value
    replaced = {*given}
    for one, other in _RIVALS:
        replaced |= other if one & {*given} else set()
        replaced |= one - {"data"} if other & {*given} else set()
    return {key: value for key, value in found.items() if key not in replaced and value is not None}


def _of_run(record: Mapping[str, Any], path: Path) -> Mapping[str, Any]:
    """The options as they were given. A run that has no record of those has them resolved."""
    if not isinstance(found := record.get("options", record.get("settings")), dict):
        raise UsageError(f"{path} is damaged, and has no settings. Give the options themselves.")
    return found


def _parsed(path: Path) -> Mapping[Any, Any]:
    import yaml

    class Loader(yaml.BaseLoader):
        """Leaves every value as text, so that `no`, `010` and `1.10` mean what they do as flags."""

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            names = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            if twice := next((name for name in {*names} if names.count(name) > 1), None):
                raise UsageError(f"{path} gives {twice!r} twice. Remove one.")
            return super().construct_mapping(node, deep)

        def construct_scalar(self, node: Any) -> Any:
            is_null = not node.style and node.value in ("", "~", "null")
            return None if is_null else node.value

    try:
        with path.open("rb") as file:
            text = file.read(_LARGEST_BYTES + 1)
        if len(text) > _LARGEST_BYTES:
            raise UsageError(f"{path} is too large to be a job file. Check --config.")
        record = json.loads(text) if path.suffix.lower() == ".json" else yaml.load(text, Loader)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check --config.") from None
    except (yaml.YAMLError, json.JSONDecodeError, UnicodeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        reason = " ".join(str(getattr(error, "problem", None) or error).split())
        raise UsageError(f"Cannot read {place}: {reason}. Mend it, and save it as UTF-8.") from None
    if not isinstance(record, dict):
        raise UsageError(f"{path} must have an option on each line, such as `lr: 2e-4`.")
    return record
