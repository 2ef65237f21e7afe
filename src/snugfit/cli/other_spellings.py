"""Rewrites a command line that is in TRL's style into snugfit's own."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from snugfit.errors import UsageError
from snugfit.options import spellings

_ARGUMENTS = ("model", "data")
# With TRL's names for these, the items of a list are words of their own.
_LISTS = ("lora_targets", "train_whole")


def respelt_arguments(
    arguments: Sequence[str], parameters: Sequence[Any]
) -> tuple[list[str], set[str]]:
    """Also returns the switches that are turned off, as by `--dora false` or `--no-dora`."""
    flags = {
        spellings.key_of(flag): (flag, parameter)
        for parameter in parameters
        for flag in (*parameter.opts, *parameter.secondary_opts)
        if flag.startswith("--")
    }
    named = {
        p.name: list[str]() for p in parameters if p.name in _ARGUMENTS and p.name not in flags
    }
    coming, words, off = deque(arguments), list[str](), set[str]()
    while coming and coming[0] != "--":
        name, mark, value = (word := coming.popleft()).partition("=")
        key = name.startswith("--") and spellings.meant(name, [*flags, *named])
        if not key:
            opposite = spellings.meant(name[5:], flags) if name.startswith("--no-") else None
            if opposite and flags[opposite][1].is_flag:
                off.add(flags[opposite][1].name)
            elif name.startswith("--") and (advice := spellings.advice_on(name)):
                raise UsageError(f"No such option: {name}. {advice}.")
            else:
                words.append(word)
            continue
        coming.extendleft([value] if mark else [])
        if key in named:
            named[key] += [coming.popleft()] if coming else []
        elif not flags[key][1].is_flag:
            words += [flags[key][0], *_value(key, spellings.key_of(name), coming)]
        elif _is_switched_on(name, bool(mark), "data" in named, coming):
            words.append(flags[key][0])
        else:
            off.add(flags[key][1].name)
    # Any DATA goes last, since MODEL may be among the words.
    return [*named.get("model", ()), *words, *coming, *named.get("data", ())], off


def _value(key: str, spelt: str, coming: deque[str]) -> list[str]:
    items = [coming.popleft()] if coming else []
    while key in _LISTS and spelt != key and coming and not coming[0].startswith("-"):
        items.append(coming.popleft())
    if key == "optimizer":
        items = [spellings.VALUE_SYNONYMS.get(item, item) for item in items]
    return [",".join(items)] if items else []


def _is_switched_on(name: str, has_value: bool, takes_data: bool, coming: deque[str]) -> bool:
    """In a command that takes no DATA, a word after a switch may be a prompt."""
    values = spellings.SWITCHES if has_value else ("true", "false") if takes_data else ()
    if coming and coming[0].lower() in values:
        return spellings.SWITCHES[coming.popleft().lower()]
    if has_value:
        raise UsageError(f"{name} takes true, false or no value, and not {coming[0]!r}.")
    return True
