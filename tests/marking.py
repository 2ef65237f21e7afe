"""Reads rows as examples, and writes those as text that shows their labels."""

from tiny_hub import byte_tokenizer, write_rows

from snugfit.data.causal_examples import read_examples
from snugfit.data.dataset_files import DataFiles
from snugfit.data.field_detection import Fields
from snugfit.data.formats.files import ReadOptions

CHAT = byte_tokenizer()
USUAL = ReadOptions()


def marked(examples, tokenizer=CHAT):
    """Each example as text, with brackets around what the loss is taken on."""
    texts = []
    for index in range(len(examples)):
        pieces = (
            f"[{tokenizer.decode(i)}]" if on else tokenizer.decode(i)
            for i, on in zip(*examples.tokens[index], strict=True)
        )
        texts.append("".join(pieces).replace("][", ""))
    return texts


def read_file(path, tokenizer=CHAT, max_length=100, reading=USUAL, **fields):
    return read_examples(DataFiles.at(path, reading), tokenizer, max_length, Fields(**fields))


def read(tmp_path, rows, tokenizer=CHAT, max_length=100, **fields):
    return read_file(write_rows(tmp_path / "data.jsonl", rows), tokenizer, max_length, **fields)


def turns(*contents, **last):
    messages = [
        {"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)
    ]
    return {"messages": [*messages[:-1], messages[-1] | last]}
