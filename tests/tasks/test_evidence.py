"""What shows that training helped: held-out rows, the evaluation before it, and answers."""

import json
from decimal import Decimal
from pathlib import Path

import pytest
import transformers
from commands import invoke, workplace  # noqa: F401
from following import evaluated, options_for
from runs import prepare, run
from tiny_hub import save_model, sums, tiny_decoder, write_rows

from snugfit import SnugfitError
from snugfit.data import stream_shards
from snugfit.tasks.answer_scoring import final_number

ROWS = [{"question": f"{letter}?", "answer": f"<b>{n}"} for n, letter in enumerate("abcd")]


@pytest.fixture(autouse=True)
def files(workplace):  # noqa: F811
    save_model(Path("model"), tiny_decoder())
    write_rows(Path("rows.jsonl"), ROWS)


@pytest.mark.parametrize("options", [{}, {"pack": True}, {"model": "t5"}])
def test_a_writers_rows_are_held_out_with_all_that_have_their_prompt(options):
    config = transformers.T5Config(
        vocab_size=257, d_model=8, d_ff=8, num_layers=1, decoder_start_token_id=0
    )
    save_model(Path("t5"), transformers.T5ForConditionalGeneration(config))
    write_rows(Path("twice.jsonl"), [*sums(10), *(row | {"answer": "No"} for row in sums(10))])
    model = options.pop("model", "model")
    data = prepare(options_for(model, "twice.jsonl", holdout=0.2, **options), print).data
    prompts = [
        {tuple(part.last_answer(n)[0]) for n in range(len(part.tokens))}
        for part in (data.examples, data.held_out)
    ]
    assert (len(data.held_out), *map(len, prompts)) == (4, 8, 2)
    assert not set.intersection(*prompts)


def test_a_held_out_prompt_is_in_no_later_shard(monkeypatch):
    monkeypatch.setattr(stream_shards, "is_large", lambda _data: True)
    monkeypatch.setattr(stream_shards, "SHARD_BYTES", 2**15)
    write_rows(Path("many.jsonl"), sums(10) * 200)
    data = prepare(options_for("model", "many.jsonl", holdout=0.2), print).data
    later = {key for shard in data.stream.later(lambda: None, print) for key in shard.keys}
    assert len(later) == 10 - len({*data.held_out.keys}) < 10
    assert later.isdisjoint(data.held_out.keys)


def test_the_start_is_evaluated_and_the_report_has_answers_from_then_and_now():
    options = options_for(
        "model", "rows.jsonl", eval=Path("rows.jsonl"), holdout=None, steps=200, lr=0.01, samples=2
    )
    lines, said = run(options)
    details, page = (
        json.loads(Path("run/details.json").read_text()),
        Path("run/report.html").read_text(),
    )
    start = details["start"]["eval_loss"]
    assert start == pytest.approx(evaluated("model", "rows.jsonl")["loss"], abs=1e-5)
    assert f"Before training: evaluation loss {start:.4f}" in said
    assert f"{start:.4f} → {lines[-1]['eval_loss']:.4f}" in page
    assert [(s["expected"], s["after"]) for s in details["samples"]] == [
        ("<b>0",) * 2,
        ("<b>1",) * 2,
    ]
    assert details["samples"][0]["before"] != "<b>0"
    assert "<td>&lt;b&gt;1</td>" in page

    write_rows(
        Path("test.jsonl"), [ROWS[0], ROWS[1] | {"answer": "It is 1."}, ROWS[2] | {"answer": "7"}]
    )
    found = evaluated("run", "test.jsonl", "--generate")
    assert (found["exact_match"], found["final_number"]) == pytest.approx((1 / 3, 2 / 3))


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("#### 1,250", "1250"),
        ("So it is $-3.50.", "-3.5"),
        ("8-3", "3"),
        ("1, 2,3", "3"),
        ("no", None),
    ],
)
def test_the_final_number_is_found(text, wanted):
    assert final_number(text) == (wanted and Decimal(wanted))


def test_plain_text_has_no_answers_to_generate():
    Path("text.txt").write_text("Some words.")
    with pytest.raises(SnugfitError, match="no prompts to answer"):
        invoke("eval", "model", "text.txt", "--generate")
