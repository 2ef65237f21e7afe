"""DPO, ORPO and KTO against TRL's trainers, and the rows that they take."""

import math
from pathlib import Path

import datasets
import pytest
import transformers
import trl
from commands import invoke, workplace  # noqa: F401
from following import assert_follows, assert_resumes, evaluated, options_for, records
from runs import prepare, run
from tiny_hub import byte_tokenizer, save_model, tiny_decoder, write_rows

from snugfit import SnugfitError
from snugfit.graph import operations as ops
from snugfit.tasks import end_to_end_check, preference_passes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def turn(role, content):
    return {"role": role, "content": content}


PAIRS = [
    {
        "prompt": [turn("user", f"{n} + {n}?" + " Well?" * (n % 3))],
        "chosen": [turn("assistant", f"It is {2 * n}.")],
        "rejected": [turn("assistant", f"It is {2 * n + 1}!!" if n % 2 else "No")],
    }
    for n in range(14)
]
JUDGED = [
    {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
    for row in PAIRS
    for side in ("chosen", "rejected")
]


@pytest.fixture(autouse=True)
def files(workplace):  # noqa: F811
    save_model(Path("model"), tiny_decoder())
    write_rows(Path("pairs.jsonl"), PAIRS)
    write_rows(Path("judged.jsonl"), JUDGED)


def trainer_for(kind, settings, rows, **given):
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    usual = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    return kind(
        model=model,
        args=settings("trl", per_device_train_batch_size=4, **usual),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=byte_tokenizer(pad="</s>"),
        **given,
    )


def loss_by(trainer, features):
    return trainer.compute_loss(trainer.model, trainer.data_collator(features))


@pytest.mark.parametrize("is_padded", [False, True])
def test_dpo_follows_trl(is_padded, monkeypatch, plans):
    if is_padded:
        monkeypatch.setattr(end_to_end_check, "obstacle", lambda *_: "it is a test")
    trainer = trainer_for(trl.DPOTrainer, trl.DPOConfig, PAIRS)
    options = options_for("model", "pairs.jsonl", accumulate=2 if is_padded else 1)
    said = assert_follows(
        options,
        trainer.model,
        lambda rows: loss_by(trainer, [trainer.train_dataset[n] for n in rows]),
    )
    assert ("the largest batch, of up to" in said) != is_padded
    assert not any(op.name in ops.OPAQUE for plan in plans for op in plan.graph.operations)


def test_orpo_follows_trl():
    from trl.experimental import orpo

    trainer = trainer_for(orpo.ORPOTrainer, orpo.ORPOConfig, PAIRS)

    def loss_of(rows):
        features = [dict(trainer.train_dataset[n]) for n in rows]
        return loss_by(trainer, features)

    assert_follows(options_for("model", "pairs.jsonl", loss="orpo"), trainer.model, loss_of)


def test_kto_follows_trl():
    numbered = [row | {"number": n} for n, row in enumerate(JUDGED)]
    trainer = trainer_for(trl.KTOTrainer, trl.KTOConfig, numbered)
    known = {row["number"]: row for row in trainer.train_dataset}

    def loss_of(rows):
        others = (known[n]["completion_ids"] for n in [rows[-1], *rows[:-1]])
        return loss_by(
            trainer,
            [known[n] | {"KL_completion_ids": ids} for n, ids in zip(rows, others, strict=True)],
        )

    said = assert_follows(options_for("model", "judged.jsonl"), trainer.model, loss_of)
    assert "by KTO" in said
    assert max(trainer._metrics["eval"]["kl"]) > 0.1


def test_a_prompt_is_computed_once_and_so_are_the_references_scores(monkeypatch):
    job = prepare(options_for("model", "pairs.jsonl"), print)
    (chosen, _), (rejected, _) = job.examples.item(1)
    assert job.examples.lengths()[1] == len(chosen) + len("3!!") < len(chosen + rejected)
    scored, score = [], preference_passes.Scorer.__call__
    monkeypatch.setattr(
        preference_passes.Scorer,
        "__call__",
        lambda self, items: (scored.extend(items), score(self, items))[1],
    )
    run(options_for("model", "pairs.jsonl", steps=12))
    assert len(scored) == len(PAIRS)


@pytest.mark.parametrize("data", ["pairs.jsonl", "judged.jsonl"])
def test_a_run_resumes_bit_for_bit(data):
    assert_resumes("model", data, steps=6)


def test_an_adapter_learns_to_prefer_and_is_then_a_language_model():
    said = invoke("train", "model", "pairs.jsonl", "--out", "run", "--lr", "0.01", "--epochs", "15")
    assert "Before training: evaluation loss 0.6931, reward accuracy 50.00%" in said
    found = evaluated("run", "pairs.jsonl")
    assert (found["reward_accuracy"], found["loss"] < 0.6) == (1, True)
    assert found["reward_margin"] > 0.2
    assert "perplexity" in evaluated("run", "pairs.jsonl", "--answer-field", "chosen")
    assert records("predict", "run", "1 + 1?", "--max-new-tokens", "3")[0]["tokens"] <= 3
    assert "will take about" in invoke("plan", "model", "pairs.jsonl")


def test_an_adapter_from_elsewhere_is_scored_against_its_base_on_whole_rows():
    save_model(Path("model"), tiny_decoder(max_position_embeddings=1024))
    invoke("train", "model", "pairs.jsonl", "--out", "run", "--lr", "0.01")
    write_rows(Path("long.jsonl"), [{"prompt": "so " * 200, "chosen": "Yes", "rejected": "No"}])
    wanted = evaluated("run", "long.jsonl")["reward_margin"]
    invoke("export", "run", "--out", "foreign")
    Path("foreign/snugfit.json").unlink()
    assert evaluated("foreign", "long.jsonl")["reward_margin"] == pytest.approx(wanted)
    assert wanted


def test_the_reference_of_an_adapter_that_is_trained_further_is_that_adapter():
    invoke("train", "model", "pairs.jsonl", "--answer-field=chosen", "--out=first", "--lr=0.03")
    lines, _ = run(options_for("first", "pairs.jsonl", full=False, steps=1, lr=1e-9))
    assert "perplexity" in evaluated("first", "pairs.jsonl")
    assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert evaluated("run", "pairs.jsonl")["loss"] == pytest.approx(math.log(2), abs=1e-4)
    Path("first").rename("moved")
    with pytest.raises(SnugfitError, match=r"measured against .*first"):
        evaluated("run", "pairs.jsonl")


ASKED, GOOD, BAD = turn("user", "Hi"), turn("assistant", "Yes"), turn("assistant", "No")
SHARE_GPT = {"conversations": [{"from": "human", "value": "Hi"}]}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi", "chosen": "Yes", "rejected": "No"},
        {"Question": "Hi", "chosen_response": "Yes", "rejected_response": "No"},
        {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {
            "prompt": "Hi",
            "chosen": [ASKED, GOOD],
            "rejected": [ASKED, BAD],
            "messages": [ASKED, GOOD],
        },
        {"messages": [ASKED, GOOD], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"chosen": "\n\nHuman: Hi\n\nAssistant: Yes", "rejected": "\n\nHuman: Hi\n\nAssistant: No"},
        SHARE_GPT
        | {
            side: {"from": "gpt", "value": v} for side, v in (("chosen", "Yes"), ("rejected", "No"))
        },
    ],
)
def test_each_layout_gives_the_same_example(row):
    shown = invoke("preview", "model", str(write_rows(Path("row.jsonl"), [row])))
    prompt = "<user>Hi</s><assistant>"
    assert f"Chosen:\n{prompt}[[Yes</s>]]\nRejected:\n{prompt}[[No</s>]]" in shown


def test_only_what_follows_the_shared_turns_is_scored():
    rows = [
        {side: [ASKED, GOOD, ASKED, last] for side, last in (("chosen", GOOD), ("rejected", BAD))}
    ]
    assert invoke("preview", "model", str(write_rows(Path("a.jsonl"), rows))).count("[[Yes") == 1
    rows = [{"chosen": "The sky is blue", "rejected": "The sky is red"}]
    assert "The sky is [[red</s>]]" in invoke(
        "preview", "model", str(write_rows(Path("a.jsonl"), rows))
    )


def test_the_rarer_verdict_weighs_more():
    write_rows(Path("few.jsonl"), JUDGED[:2] + JUDGED[3::2])
    assert prepare(options_for("model", "few.jsonl"), print).task.balance == (14, 1)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (
            PAIRS[0] | {"rejected": PAIRS[0]["chosen"]},
            [],
            "line 2: its chosen and its rejected answer are the same",
        ),
        (PAIRS[0] | {"images": ["a.png"]}, [], "line 2: it has 'images'"),
        (PAIRS[0], ["--loss", "kto"], "has pairs of answers, and KTO needs single"),
    ],
)
def test_a_bad_row_is_named(row, options, message):
    write_rows(Path("bad.jsonl"), [PAIRS[1], row, PAIRS[2]])
    with pytest.raises(SnugfitError, match=message):
        invoke("preview", "model", "bad.jsonl", *options)
