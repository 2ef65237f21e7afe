"""Labels conversations with each chat template that TRL installs, and compares with TRL's masks.

The models' tokenizers are not needed: a stand-in has one token a byte, and one for each tag.

    python benchmarks/chat_templates.py [--show NAME]
"""

import argparse
import importlib.util
import re
from collections import Counter
from itertools import groupby
from pathlib import Path

import tokenizers
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from snugfit.data.chat.options import ChatOptions
from snugfit.data.field_detection import RowLayout, read_row
from snugfit.data.rows import UnusableRow
from snugfit.data.tokenization import RowEncoder

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(p.stem for p in FOLDER.glob("*.jinja") if not p.stem.endswith("_training"))
_TAGS = re.compile(r"<[^<>\s'\"{}+]+>|\[/?[A-Z_]{3,}\]")
_WORDS = re.compile("Countthem|Goon|Looking|Beta|north|south|(?<![A-Z])A(?![A-Za-z])")
_ENDING = re.compile(r"(.*?)((?:<[^<>]*>)?)", re.DOTALL)
# As the models' generation_config.json has them, where the template does not show it.
_STOPS = {"glm": ("<|user|>", "<|observation|>"), "phi": ("<|end|>",)}
_SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "Which"}}}
_FUNCTION = {
    "name": "tide",
    "description": "Levels",
    "parameters": _SCHEMA | {"required": ["port"]},
}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*ports):
    functions = ({"name": "tide", "arguments": {"port": port}} for port in ports)
    return [{"type": "function", "function": function} for function in functions]


FIRST, SECOND = turn("user", "Which one?"), turn("user", "And then?")
ROWS = {
    "plain": [FIRST, turn("assistant", "A")],
    "system": [turn("system", "Be brief."), FIRST, turn("assistant", "A")],
    "turns": [FIRST, turn("assistant", "A"), SECOND, turn("assistant", "Beta")],
    "reasoning": [
        *(FIRST, turn("assistant", "A", reasoning_content="Count them.")),
        *(SECOND, turn("assistant", "Beta", reasoning_content="Go on.")),
    ],
    "inline reasoning": [
        *(FIRST, turn("assistant", "<think>\nCount them.\n</think>\n\nA")),
        *(SECOND, turn("assistant", "<think>Go on.</think>Beta")),
    ],
    "call": [
        *(FIRST, turn("assistant", "", tool_calls=calling("north"))),
        *(turn("tool", "Ebbing", name="tide"), turn("assistant", "A")),
    ],
    "text and calls": [
        *(FIRST, turn("assistant", "Looking.", tool_calls=calling("north", "south"))),
        *(turn("tool", "Ebbing"), turn("tool", "Rising"), turn("assistant", "Beta")),
    ],
}
ROWS = {name: {"messages": messages} for name, messages in ROWS.items()}
ROWS["tools"] = ROWS["call"] | {"tools": [{"type": "function", "function": _FUNCTION}]}


def tokenizer_for(name):
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    alphabet = {token: number for number, token in enumerate(sorted(ByteLevel.alphabet()))}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(alphabet, []))
    core.pre_tokenizer = ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<BOS>", "<EOS>", *sorted(set(_TAGS.findall(template)))])
    ends = {"bos_token": "<BOS>", "eos_token": "<EOS>", "name_or_path": name}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, **ends
    )


def spans(tokenizer, ids, marks):
    """Each stretch of learned text, after all the text that comes before it."""
    found, start = [], 0
    for is_learned, run in groupby(marks):
        stop = start + len([*run])
        if is_learned:
            found.append((tokenizer.decode(ids[:start]), tokenizer.decode(ids[start:stop])))
        start = stop
    return found


def encoder_for(tokenizer):
    names = _STOPS.get(tokenizer.name_or_path[:3], ())
    stops = frozenset(filter(None, map(tokenizer.get_vocab().get, names)))
    return RowEncoder(tokenizer, 10**6, ChatOptions(stops=stops).writer(tokenizer))


def labelled(encoder, row):
    """Raises `UnusableRow`."""
    examples = encoder.examples(read_row(row, RowLayout("messages", ("messages",))))
    return [span for example in examples for span in spans(encoder.tokenizer, *example)]


def labelled_by_trl(tokenizer, name, row):
    """None if TRL has no twin of the template, or cannot write the row with it."""
    if not (twin := FOLDER / f"{name}_training.jinja").exists():
        return None
    options = {"chat_template": twin.read_text(encoding="utf-8"), "tools": row.get("tools")}
    try:
        found = tokenizer.apply_chat_template(
            row["messages"], return_dict=True, return_assistant_tokens_mask=True, **options
        )
    except Exception:
        return None
    return spans(tokenizer, found["input_ids"], found["assistant_masks"])


def bare(text):
    return "".join(text.split())


def difference(context, ours, theirs, row):
    """The first cause that explains how what each learns of one turn differs."""
    if ours == theirs:
        return "The same"
    ours, theirs, context = bare(ours), bare(theirs), bare(context)
    if ours == theirs:
        return "White space alone, mostly a line break after the stop"
    if theirs.endswith(ours) and context.endswith(theirs[: -len(ours)]):
        return "TRL also learns the end of the request, such as an opening <think>"
    learned = [set(_WORDS.findall(text)) for text in (ours, theirs)]
    if learned[0] - learned[1]:
        return "TRL's template leaves out reasoning or text that the row has"
    if learned[1] - learned[0]:
        return "TRL learns an answer's text after the calls' results, and snugfit with its calls"
    if "<think>" in str(row) and learned[0] & {"Countthem", "Goon"}:
        return "Reasoning in <think> tags is put into the template's own form"
    (own, own_end), (other, other_end) = (_ENDING.fullmatch(t).groups() for t in (ours, theirs))
    if own_end != other_end and own.endswith(other):
        return "TRL's template ends an earlier turn with a mark that is not the last turn's stop"
    if theirs == ours + "<EOS>":
        return "TRL also learns an end of text after the stop"
    if ours.endswith(theirs):
        return "snugfit also learns what the request leaves to write, such as a closing </think>"
    return f"UNEXPLAINED: {ours!r} against {theirs!r}"


def outcomes_of(name):
    """For each row's turns, how they compare with TRL's, or why the row is refused."""
    encoder = encoder_for(tokenizer := tokenizer_for(name))
    for row in ROWS.values():
        try:
            ours = labelled(encoder, row)
        except UnusableRow as error:
            yield f"Refused: {str(error).partition('. ')[0].partition(':')[0]}"
            continue
        theirs = labelled_by_trl(tokenizer, name, row) or []
        if len(theirs) != len(ours):
            yield from ["TRL has no mask to compare with"] * len(ours)
            continue
        for (context, own), (_, other) in zip(ours, theirs, strict=True):
            yield difference(context, own, other, row)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--show", choices=NAMES, metavar="NAME", help="print one's labels instead")
    if name := parser.parse_args().show:
        for kind, row in ROWS.items():
            try:
                found = labelled(encoder_for(tokenizer_for(name)), row)
            except UnusableRow as error:
                found = [("", str(error))]
            print(kind, *(f"\n  {context[-40:]!r} -> {text!r}" for context, text in found))
        return
    print(f"{len(NAMES)} templates, {len(ROWS)} conversations. Turns, or refused rows:")
    for outcome, count in Counter(o for name in NAMES for o in outcomes_of(name)).most_common():
        print(f"{count:5}  {outcome}")


if __name__ == "__main__":
    main()
