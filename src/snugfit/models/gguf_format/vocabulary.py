"""A tokenizer from a GGUF file's metadata, and the metadata for a tokenizer.

A file names the way in which a text is split before its bytes are merged, so only known ways pass.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tokenizers
import transformers
from gguf import TokenType
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

from snugfit.errors import UsageError

_OWN = "tokenizer.ggml."
_SPACE = "▁"
_SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}

_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ONE_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_words(digits: str, has_marks: bool = False) -> str:
    letters, marks = (r"[\p{L}\p{M}]", r"\p{M}") if has_marks else (r"\p{L}", "")
    others = rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*"
    return "|".join([_ENDING, f"{_LEAD}{letters}+", digits, others, _BLANKS])


def _by_case(digits: str, ending: str = "") -> str:
    words = (f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}")
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _BLANKS])


class _Splitting(NamedTuple):
    """With no `pattern` it is GPT-2's, perhaps after single `digits` are split off."""

    pattern: str | None = None
    digits: bool = False
    takes_whole_words: bool = False
    is_composed: bool = False


_QWEN2 = _Splitting(_by_words(_ONE_DIGIT), is_composed=True)
_SPLITTINGS = {
    "gpt-2": _Splitting(),
    **dict.fromkeys(("smollm", "refact", "starcoder"), _Splitting(digits=True)),
    **dict.fromkeys(("llama-bpe", "llama3"), _Splitting(_by_words(_THREE_DIGITS), False, True)),
    "dbrx": _Splitting(_by_words(_THREE_DIGITS)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
    "qwen35": _Splitting(_by_words(_ONE_DIGIT, has_marks=True), is_composed=True),
    **dict.fromkeys(
        ("gpt-4o", "llama4"), _Splitting(_by_case(_THREE_DIGITS, f"{_ENDING}?"), False, True)
    ),
    "tekken": _Splitting(_by_case(_ONE_DIGIT), takes_whole_words=True),
}


def tokenizer_from(metadata: Mapping[str, Any], title: str) -> Any:
    own = {key.removeprefix(_OWN): v for key, v in metadata.items() if key.startswith(_OWN)}
    kind, splitting = own.get("model"), _SPLITTINGS.get(own.get("pre", "gpt-2"))
    if kind not in ("llama", "gemma4") and not (kind == "gpt2" and splitting):
        raise UsageError(
            f"{title} has the tokenizer {own.get('pre') or kind!r}, which snugfit cannot build. "
            "Use the model's safetensors."
        )
    tokens, types = list(own["tokens"]), [*map(int, own["token_type"])]
    core = _of_bytes(tokens, own, splitting) if kind == "gpt2" else _of_pieces(tokens, types, own)
    added = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    core.add_tokens(
        [
            AddedToken(token, special=sort != TokenType.USER_DEFINED, normalized=False)
            for token, sort in zip(tokens, types, strict=True)
            if sort in added and token.strip(_SPACE)
        ]
    )
    ids = {f"{name}_token": own.get(f"{key}_token_id") for name, key in _SPECIAL.items()}
    named = {name: tokens[number] for name, number in ids.items() if number is not None}
    if own.get("add_bos_token", kind != "gpt2" or own.get("pre") in ("llama-bpe", "llama3")):
        first = (named["bos_token"], ids["bos_token"])
        core.post_processor = tokenizers.processors.TemplateProcessing(
            single=[first[0], "$A"], special_tokens=[first]
        )
    template = metadata.get("tokenizer.chat_template")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, **named
    )


def _listed_merges(own: Mapping[str, Any]) -> list[Any]:
    return [tuple(merge.split(" ")) for merge in own.get("merges", ())]


def _of_bytes(tokens: list[str], own: Mapping[str, Any], splitting: Any) -> Any:
    vocabulary = {token: number for number, token in enumerate(tokens)}
    model = tokenizers.models.BPE(
        vocabulary, _listed_merges(own), ignore_merges=splitting.takes_whole_words
    )
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if splitting.digits else []
    if splitting.pattern:
        steps.append(pre_tokenizers.Split(tokenizers.Regex(splitting.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitting.pattern))
    core = tokenizers.Tokenizer(model)
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    core.normalizer = normalizers.NFC() if splitting.is_composed else None
    return core


def _of_pieces(tokens: list[str], types: Sequence[int], own: Mapping[str, Any]) -> Any:
    """SentencePiece joins the two neighbours that make the token with the highest score."""
    tokens[:] = [token.replace(" ", _SPACE) for token in tokens]
    vocabulary, merges = {token: n for n, token in enumerate(tokens)}, _listed_merges(own)
    ranked = () if merges else (-own["scores"]).argsort(kind="stable")
    for token in (
        tokens[n] for n in ranked if types[n] == TokenType.NORMAL or not tokens[n].strip(_SPACE)
    ):
        pairs = ((token[:cut], token[cut:]) for cut in range(1, len(token)))
        merges += [pair for pair in pairs if pair[0] in vocabulary and pair[1] in vocabulary]
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if own.get("add_space_prefix", own["model"] == "llama"):
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps.append(decoders.Strip(left=1))
    else:
        core.normalizer = normalizers.Replace(" ", _SPACE)
    core.decoder = decoders.Sequence(steps)
    return core


def metadata_for(
    tokenizer: Any, size: int, stops: Sequence[int], architecture: str, title: str
) -> dict[str, Any]:
    """For a model with `size` embeddings, whose answers end at any of the `stops`."""
    core = json.loads(tokenizer.backend_tokenizer.to_str())
    model, added = core["model"], {token["id"]: token for token in core["added_tokens"]}
    own = _kind_of(core, architecture, title)
    names = {number: token for token, number in model["vocab"].items()}
    names |= {number: token["content"] for number, token in added.items()}
    own["tokens"] = [names.get(number, f"[PAD{number}]") for number in range(size)]
    own["token_type"] = [
        int(_type_of(names.get(number), added.get(number), model)) for number in range(size)
    ]
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    if own["model"] != "llama":
        own["merges"] = [*map(" ".join, merges)]
    if own["model"] != "gpt2":
        ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(merges)])}
        own["scores"] = [-float(ranks.get(token, len(merges))) for token in own["tokens"]]
        own["add_space_prefix"] = tokenizer.tokenize("a")[0].startswith(_SPACE)
    for name, key in _SPECIAL.items():
        if (number := getattr(tokenizer, f"{name}_token_id")) in range(size):
            own[f"{key}_token_id"] = number
    own |= dict(zip(("eos_token_id", "eot_token_id", "eom_token_id"), stops, strict=False))
    own["add_bos_token"] = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
    found = {_OWN + key: value for key, value in own.items()}
    template = tokenizer.chat_template and tokenizer.get_chat_template()
    return found | ({"tokenizer.chat_template": template} if template else {})


def _type_of(token: str | None, added: Mapping[str, Any] | None, model: Any) -> TokenType:
    if token is None:
        return TokenType.UNUSED
    if model["byte_fallback"] and len(token) == len("<0x00>") and token.startswith("<0x"):
        return TokenType.BYTE
    if added is None or not token.strip(_SPACE):
        return TokenType.NORMAL
    return TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED


def _kind_of(core: Mapping[str, Any], architecture: str, title: str) -> dict[str, Any]:
    model, steps = core["model"], core["pre_tokenizer"] or {}
    by_type = {step.get("type"): step for step in steps.get("pretokenizers", [steps])}
    if model["type"] == "BPE" and model["byte_fallback"] and "ByteLevel" not in by_type:
        return {"model": "gemma4" if architecture == "gemma4" else "llama"}
    if model["type"] == "BPE" and not by_type.get("ByteLevel", {}).get("add_prefix_space", True):
        pattern = by_type.get("Split", {}).get("pattern", {}).get("Regex")
        alike = [n for n, s in _SPLITTINGS.items() if s[:2] == (pattern, "Digits" in by_type)]
        alike.sort(key=lambda n: _SPLITTINGS[n].takes_whole_words != model["ignore_merges"])
        # llama.cpp refuses such a vocabulary without merges.
        if alike and model["merges"]:
            return {"model": "gpt2", "pre": alike[0]}
    raise UsageError(
        f"The tokenizer of {title} splits a text in a way that snugfit has no GGUF name for. Use "
        "--format merged, and then llama.cpp's convert_hf_to_gguf.py."
    )
