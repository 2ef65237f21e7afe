"""`train`, `plan`, `eval`, `predict` and `export` with classifiers, and the strategies."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from commands import invoke, job, scores_of, workplace  # noqa: F401
from PIL import Image
from runs import prepare, run
from tiny_classifiers import save_encoder, save_resnet, words, write_images, write_table
from tiny_hub import byte_tokenizer, save_model, write_rows

import snugfit
from snugfit.runtime.prefix_cache import PrefixCache
from snugfit.step.step_runner import StepRunner


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("how", ["full", "lora", "decoder", "quantized"])
def test_a_text_classifier_learns_and_plain_transformers_gives_the_same_answers(how):
    if how == "decoder":
        save_model(Path("decoder"))
    options = {"full": how == "full", "quantize": 8 if how == "quantized" else None, "lr": 0.003}
    model = "decoder" if how == "decoder" else "encoder"
    metrics, said = run(job(model, **options, epochs=8, holdout=0.25, eval_every=99))
    assert "9 examples held out" in said
    assert "with a new head for 3 classes" in said
    assert metrics[-1]["eval_accuracy"] == 1
    invoke("export", "run", "--out", "whole", "--format", "merged")
    plain = transformers.AutoModelForSequenceClassification.from_pretrained("whole")
    assert plain.config.id2label == {0: "aa", 1: "bb", 2: "cc"}
    texts, labels = zip(*words()[1:], strict=True)
    scores = scores_of(plain, texts)
    targets = torch.tensor([plain.config.label2id[label] for label in labels])
    found = json.loads(invoke("eval", "run", "words.csv", "--json"))
    expected = torch.nn.functional.cross_entropy(scores, targets).item()
    assert (found["loss"], found["accuracy"]) == (pytest.approx(expected, abs=1e-5), 1)
    if how != "lora":
        return
    verdicts = invoke("predict", "run", "--best", "--file", "words.csv", "--json").splitlines()
    assert [(v["input"], v["label"]) for v in map(json.loads, verdicts)] == words()[1:]
    assert invoke("predict", "run", "cccc", "aaaaa") == "cc\naa\n"
    base = type(plain).from_pretrained("encoder", num_labels=3)
    for opened in (peft.PeftModel.from_pretrained(base, "run"), snugfit.load("run")):
        torch.testing.assert_close(scores_of(opened, texts), scores, atol=1e-4, rtol=0)


def test_an_image_model_with_one_score_is_not_taken_for_a_classifier():
    save_resnet(Path("resnet"), labels=1)
    with pytest.raises(snugfit.SnugfitError, match="scores of a kind that the command cannot try"):
        invoke("predict", "resnet", str(write_images(Path("photos"), 1)))


def test_an_image_classifier_gets_a_new_head_even_for_as_many_classes():
    old = snugfit.load(save_resnet(Path("resnet"))).classifier[1].weight
    write_images(Path("photos/train")), write_images(Path("photos/val"), 2)
    Path("photos/train/red/notes.txt").touch()
    run(job("resnet", "photos", "untrained", steps=1, lr=1e-9, head_lr=1e-9))
    assert not torch.allclose(snugfit.load("untrained").classifier[1].weight, old, atol=1e-3)
    metrics, said = run(job("resnet", "photos", epochs=12, lr=0.01, eval_every=99))
    assert "photos/val has 6 examples in 3 classes" in said
    assert "Left out 1 file not named as an image of a class" in said
    assert metrics[-1]["eval_accuracy"] == 1
    assert "accuracy 100.00%, over 6 examples" in invoke("eval", "run", "photos")
    assert invoke("predict", "run", "photos/val/red/0.PNG", "photos/val/blue") == (
        "red\nblue\tphotos/val/blue/0.PNG\nblue\tphotos/val/blue/1.PNG\n"
    )
    invoke("export", "run", "--out", "whole")
    plain = transformers.pipeline("image-classification", "whole")
    with Image.open("photos/val/green/1.PNG") as image:
        (expected, *_) = plain(image)
    found = json.loads(invoke("predict", "run", "photos/val/green/1.PNG", "--json"))
    assert (found["label"], found["probability"]) == ("green", pytest.approx(expected["score"]))
    _, said = run(job("run", "photos", "again", steps=1))
    assert "with its own head" in said


def test_pairs_are_read_as_the_tokenizer_joins_them():
    rows = [
        {"premise": text, "hypothesis": "b", "label": label == "aa"} for text, label in words()[1:]
    ]
    run(job(data=write_rows(Path("pairs.jsonl"), rows), steps=1, full=True))
    found = json.loads(invoke("predict", "run", "one", "--pair", "two", "--json", "--top-k", "5"))
    with torch.no_grad():
        scores = snugfit.load("run")(**byte_tokenizer()("one", "two", return_tensors="pt")).logits
    expected = dict(zip(["false", "true"], scores[0].softmax(0).tolist(), strict=True))
    assert found["top"] == pytest.approx(expected)
    with pytest.raises(snugfit.SnugfitError, match=r"classifies pairs of texts\. Give the second"):
        invoke("predict", "run", "one")


@pytest.mark.parametrize("strategy", ["auto", "gradual"])
def test_a_run_that_changes_its_layers_resumes_bit_for_bit(strategy, monkeypatch):
    hits, look_up = [], PrefixCache.look_up
    monkeypatch.setattr(PrefixCache, "look_up", lambda *a: hits.append(look_up(*a)) or hits[-1])
    options = {"strategy": strategy, "steps": 20, "holdout": 0, "freeze": ("embeddings", "layer.0")}
    unbroken, said = run(job(**options))
    changes = [line["step"] for line in lines("run/layers.jsonl") if "change" in line]
    assert f"After step {changes[0]}: {'un' * (strategy == 'gradual')}froze" in said
    assert any(hits)

    def stop(metrics, *_):
        if metrics.step == changes[0] + 1:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        run(job(out="broken", **options), stop)
    with pytest.raises(snugfit.SnugfitError, match="--freeze is not set, and was embeddings"):
        run(job(out="broken", **options | {"freeze": ()}))
    resumed, _ = run(job(out="broken", **options))
    assert [line["loss"] for line in resumed] == [line["loss"] for line in unbroken]
    for name in ("model.safetensors", "layers.jsonl"):
        assert Path("broken", name).read_bytes() == Path("run", name).read_bytes()
    base, last = snugfit.load("encoder"), snugfit.load("broken/checkpoints/step-000020").bert
    still = [n for n, p in base.named_parameters() if torch.equal(p, last.get_parameter(n))]
    assert {name.split(".attention")[0][:15] for name in still if "layer" in name} == {
        "encoder.layer.0"
    }


# Its model is two numbers wide, so its layer norms let no gradient through.
@pytest.mark.filterwarnings("ignore:At step .*gradient")
def test_a_classifiers_run_of_format_1_opens_reports_and_goes_on(monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/classifier-format-1", "old")
    monkeypatch.chdir("old")
    assert "damaged" not in invoke("verify", "run", "--base", "model")
    assert snugfit.load("run", base="model").config.id2label == {0: "aa", 1: "bb", 2: "cc"}
    invoke("report", "run")
    assert "After step 1: unfroze" in Path("run/report.html").read_text(encoding="utf-8")
    options = {"lora": 1, "lora_targets": ("query",), "strategy": "gradual", "holdout": 0.25}
    rates = {"lr": 0.01, "head_lr": 0.01, "label_smoothing": 0.1, "batch_size": 4}
    _, said = run(job("model", steps=6, **options, **rates))
    assert "from step 2" in said
    assert [line["step"] for line in lines("run/layers.jsonl") if "change" in line] == [1, 2, 3]


def test_a_step_has_the_smoothed_loss_of_its_examples_over_all_its_batches():
    save_encoder(Path("still"), hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    options = {"steps": 1, "lr": 1e-9, "head_lr": 1e-9, "holdout": 0, "accumulate": 8}
    (line,), _ = run(job("still", full=True, label_smoothing=0.3, batch_size=5, **options))
    texts, labels = zip(*words()[1:], strict=True)
    targets = torch.tensor(["abc".index(label[0]) for label in labels])
    scores = scores_of(snugfit.load("run"), texts)
    expected = torch.nn.functional.cross_entropy(scores, targets, label_smoothing=0.3)
    assert (line["examples"], line["loss"]) == (36, pytest.approx(expected.item(), abs=1e-6))


def test_plan_counts_only_what_is_trained_and_needs_no_data():
    save_resnet(Path("resnet"))
    whole, head = (
        json.loads(invoke("plan", "resnet", "--json", *more))["memory"]["optimizer state"]
        for more in ([], ["--strategy", "head"])
    )
    assert head == 2 * 4 * (16 * 3 + 3) < whole
    assert "32 x 12 tokens" in invoke("plan", "encoder", "words.csv", "--strategy", "gradual")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freeze": ("layer.7",)}, "No layer is called 'layer.7'"),
        (
            {"freeze": ("pooler", "classifier"), "strategy": "head"},
            "'head' leaves nothing to train",
        ),
        ({"data": "single.csv"}, "single.csv has a single class, 'aa'"),
        ({"eval": Path("other.csv")}, "other.csv, line 3: the label 'dd' was never seen in the tr"),
        ({"data": "wide.csv"}, "could be 'label' or 'class'. Name it with --label-field"),
        ({"data": "photos"}, "encoder is a bert model, so it cannot do image classification"),
        ({"model": "resnet"}, "Give it a folder of images for each class"),
        ({"model": "resnet", "data": "photos"}, "Cannot read the image photos/red/0.PNG"),
        ({"image_size": 32}, "--image-size has no meaning in text classification"),
        ({"task": "generation"}, "only a causal language model can continue a text"),
    ],
)
def test_bad_input_is_named_and_leaves_no_folder(options, message):
    write_table(Path("single.csv"), words(labels=["aa"]))
    write_table(Path("other.csv"), words(1, ["aa", "dd"]))
    write_table(Path("wide.csv"), [("text", "label", "class"), ("a", "b", "c")])
    save_resnet(Path("resnet"))
    shutil.copyfile("words.csv", write_images(Path("photos"), 1) / "red/0.PNG")
    with pytest.raises(snugfit.SnugfitError, match=message):
        run(job(**options))
    assert not Path("run").exists()


@pytest.mark.parametrize(("model", "data"), [("encoder", "words.csv"), ("resnet", "photos")])
def test_a_step_that_fails_in_its_second_batch_leaves_no_trace(model, data, monkeypatch):
    save_resnet(Path("resnet")), write_images(Path("photos"))
    options = {"steps": 2, "batch_size": 4, "accumulate": 2, "holdout": 0, "full": True}
    run(job(model, data, "unbroken", **options))
    take, calls = StepRunner.step, []

    def failing(*arguments, **given):
        calls.append(None)
        if len(calls) == 4:
            raise snugfit.StorageError("The disk has gone.")
        return take(*arguments, **given)

    monkeypatch.setattr(StepRunner, "step", failing)
    with pytest.raises(snugfit.SnugfitError, match="Step 2: The disk has gone"):
        run(job(model, data, **options))
    run(job(model, data, **options))
    found, expected = (Path(out, "model.safetensors").read_bytes() for out in ("run", "unbroken"))
    assert found == expected


def test_a_tight_budget_pads_to_no_longer_a_batch_than_it_planned():
    short, long = ([("a" * length, str(n % 2)) for n in range(800)] for length in (5, 33))
    write_table(Path("words.csv"), [("text", "label"), *short, *long])
    ready = prepare(job(holdout=0), print)
    assert len(ready.lengths) == 2
    assert ready.choose_lengths(1) == ready.lengths[-1:]


def test_a_run_of_many_lengths_has_one_trace_and_keeps_its_order(plans):
    rows = [("a" * (6 + n % 40), str(n % 2)) for n in range(240)]
    write_table(Path("words.csv"), [("text", "label"), *rows])
    options = {"holdout": 0, "batch_size": 8, "strategy": "head", "verbose": True}
    _, said = run(job(steps=20, **options))
    assert "in batches of like lengths" in said
    assert len({plan.arena_bytes for plan in plans}) == 1
    # With more than an epoch, the frozen layers are cached, and each length has its own trace.
    _, said = run(job(steps=40, **options))
    assert "from step 20" in said
    assert "padding to" in said
    assert len({plan.arena_bytes for plan in plans}) <= 5


@pytest.mark.parametrize(("strategy", "epochs"), [("head", 1), ("auto", 3), ("gradual", 8)])
def test_texts_are_padded_for_the_cache_only_if_it_will_last(strategy, epochs):
    short, long = (prepare(job(strategy=strategy, epochs=n), print) for n in (epochs, epochs + 1))
    assert (short.caches_prefix, short.shares_trace) == (False, True)
    assert (long.caches_prefix, long.shares_trace) == (True, False)


def test_a_plan_leaves_room_to_decode_the_largest_image():
    save_resnet(Path("resnet")), write_images(Path("photos"))
    Image.new("RGB", (5000, 5000)).save("photos/red/large.png")
    nbytes = prepare(job("resnet", "photos"), print).step_options().between_bytes
    parts = json.loads(invoke("plan", "resnet", "photos", "--json"))["memory"]
    assert parts["reserve for kernels"] + parts["activations and gradients"] > nbytes > 70e6


def prepared(rows, **options):
    write_table(Path("t.csv"), [("text", "label"), *rows])
    said = []
    return prepare(job(data="t.csv", **options), said.append).data, "\n".join(said)


def numbered(labels):
    return [(f"note {n}", label) for n, label in enumerate(labels)]


def test_the_task_follows_from_all_the_labels():
    rows = numbered([1.0] * 300 + [1.5] * 5)
    assert [prepared(found)[0].task.name for found in (rows, rows[::-1])] == ["regression"] * 2


def test_the_columns_follow_from_most_rows():
    rows = [{"text": text, "label": label} for text, label in words()[1:]]
    rows[0]["topic"] = "other"
    ready = prepare(job(data=write_rows(Path("t.jsonl"), rows)), print)
    assert ready.data.usage["label_field"] == "label"


def test_a_rare_minus_one_is_no_class_unless_it_is_listed():
    rows = numbered([0, 1, 2] * 20 + [-1])
    data, said = prepared(rows, holdout=0, eval=Path("t.csv"))
    assert data.task.labels == ("0", "1", "2")
    assert len(data.examples) == len(data.held_out) == 60
    assert "Dropped 1 row with -1 for no label: line 62." in said
    assert "-1" in prepared(rows, labels=("-1", "0", "1", "2"))[0].task.labels


def test_minus_one_on_a_scale_is_a_class_or_else_a_question():
    for labels in ([-1, 0, 1] * 9, [1] * 60 + [-1]):
        assert "-1" in prepared(numbered(labels))[0].task.labels
    with pytest.raises(snugfit.SnugfitError, match=r"\(line 62\).* --labels=-1,0,1 to learn it"):
        prepared(rows := numbered([0, 1] * 30 + [-1]))
    assert len(prepared(rows, labels=("0", "1"), holdout=0)[0].examples) == 60


def test_copies_of_a_text_or_an_image_are_held_out_together():
    rows = numbered("ab" * 20)
    data, said = prepared([*rows, *((text.upper(), label) for text, label in rows)])
    assert sorted(np.unique(data.held_out.rows % 40, return_counts=True)[1]) == [2] * 4
    assert "Copies of an input stay on one side, and the data has 40." in said
    save_resnet(Path("resnet"))
    for path in sorted(write_images(Path("photos")).glob("*/*")):
        with Image.open(path) as image:
            image.save(path.with_suffix(".bmp"))
    held = prepare(job("resnet", "photos", holdout=0.34), print).data.held_out
    assert sorted(np.unique(held.rows // 2, return_counts=True)[1]) == [2] * 6


@pytest.mark.parametrize(
    ("model", "out"), [("encoder", "run"), ("resnet", "run"), ("resnet", "red/runs/test")]
)
def test_a_run_inside_its_data_resumes(model, out):
    save_resnet(Path("resnet"))
    if model == "resnet":
        write_images(Path("data"))
    else:
        Path("data").mkdir()
        shutil.copy("words.csv", "data")
    run(job(model, "data", f"data/{out}", steps=1))
    invoke("export", f"data/{out}", "--out", "data/whole", "--format", "merged")
    _, said = run(job(model, "data", f"data/{out}", steps=2))
    assert "Left out 2 folders with a run or a model" in said
    assert "from step 1" in said


def test_an_image_that_changes_stops_the_run_until_it_is_put_back():
    save_resnet(Path("resnet"))
    before = (path := write_images(Path("photos")) / "red/0.PNG").read_bytes()
    settings = job("resnet", "photos", steps=7, holdout=0)
    with pytest.raises(snugfit.SnugfitError, match=r"red/0\.PNG has changed"):
        run(settings, lambda *_: shutil.copy("photos/blue/0.PNG", path))
    path.write_bytes(before)
    assert "Resuming" in run(settings)[1]


def test_labels_and_paths_are_shown_as_text_on_one_line():
    save_resnet(Path("resnet"))
    write_images(Path("photos"), 1).joinpath("red").rename("photos/\x1b[31mr\ned")
    said = invoke("train", "resnet", "photos", "--out", "run", "--steps", "1")
    shown = invoke("predict", "run", "photos", "--top-k", "3")
    assert [len(line.split("\t")) for line in shown.splitlines()] == [4] * 3
    assert shown.count(r"\x1b[31mr\ned") == 4
    assert "\x1b" not in said + shown
