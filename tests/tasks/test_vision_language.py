"""Vision-language models of six kinds, against their own processors and forward passes."""

import base64
import http.server
import json
import threading
from functools import partial
from pathlib import Path

import datasets
import peft
import pyarrow as pa
import pytest
import torch
import transformers
import trl
from commands import invoke, workplace  # noqa: F401
from following import assert_follows, assert_resumes, evaluated, options_for, records
from PIL import Image
from pyarrow import parquet
from tiny_classifiers import COLOURS
from tiny_hub import write_rows
from tiny_vision import VIDEOS, save_vision_model

from snugfit import SnugfitError
from snugfit.data.vision_examples import Pictures

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(eagerly|no gradient reaches|recurrent layers):snugfit.SnugfitWarning"
)
IMAGE = {"type": "image"}
TEXT_PARTS = ("language_model", "text_model", "lm_head")


def text(words):
    return {"type": "text", "text": words}


def talk(*turns):
    roles = ["user", "assistant"] * len(turns)
    return [{"role": role, "content": parts} for role, parts in zip(roles, turns, strict=False)]


ROWS = [
    {"messages": talk([IMAGE, text("Hue?")], [text(name)]), "images": [f"{name}{size}.png"]}
    for name in COLOURS
    for size in (0, 1)
]
MIXED = [
    *ROWS,
    {
        "messages": talk(
            [IMAGE, text("Hue?")], [text("red")], [text("And "), IMAGE], [text("blue")]
        ),
        "images": ["red1.png", "blue0.png"],
    },
    {"messages": talk([text("Hi")], [text("Hello")]), "images": []},
]


@pytest.fixture(autouse=True)
def files(workplace):  # noqa: F811
    for name, colour in COLOURS.items():
        for number, size in enumerate([(16, 16), (40, 20)]):
            Image.new("RGB", size, colour).save(f"{name}{number}.png")
    write_rows(Path("rows.jsonl"), ROWS)
    write_rows(Path("mixed.jsonl"), MIXED)


def processed(processor, messages, names, **options):
    written = processor.apply_chat_template(messages, tokenize=False, **options)
    images = [[*map(Image.open, names)]] if names else None
    return processor(text=[written], images=images, add_special_tokens=False, return_tensors="pt")


def summed_loss(model, processor, row):
    """The answers' tokens are those between the template's marks."""
    inputs = processed(processor, row["messages"], row["images"])
    ids, marks = (
        inputs["input_ids"],
        processor.tokenizer.convert_tokens_to_ids(["<assistant>", "</s>"]),
    )
    labels, is_inside = torch.full_like(ids, -100), False
    for place, token in enumerate(ids[0]):
        labels[0, place] = token if is_inside else -100
        is_inside = token == marks[0] or (is_inside and token != marks[1])
    count = (labels >= 0).sum()
    return model(**inputs, labels=labels).loss * count, count


@pytest.mark.parametrize(
    ("kind", "trains_towers"),
    [
        ("idefics3", False),
        ("llava", False),
        ("gemma3", False),
        ("gemma4", False),
        ("qwen3_vl", False),
        ("qwen3_5", False),
        ("llava", True),
    ],
)
def test_the_loss_is_the_models_own_on_its_processors_inputs(kind, trains_towers):
    model, processor = save_vision_model(kind)
    for name, weight in model.named_parameters():
        weight.requires_grad_(trains_towers or any(part in name for part in TEXT_PARTS))

    def loss_of(rows):
        totals, counts = zip(*(summed_loss(model, processor, MIXED[n]) for n in rows), strict=True)
        return sum(totals) / sum(counts)

    assert_follows(options_for("model", "mixed.jsonl", train_towers=trains_towers), model, loss_of)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["idefics3", "llava", "gemma3", "qwen3_vl"])
def test_the_loss_is_trls(kind):
    model, processor = save_vision_model(kind)
    for name, weight in model.named_parameters():
        weight.requires_grad_(any(part in name for part in TEXT_PARTS))
    rows = [
        {
            "prompt": row["messages"][:-1],
            "completion": row["messages"][-1:],
            "images": row["images"],
        }
        for row in ROWS
    ]
    data = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    usual = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    trainer = trl.SFTTrainer(
        model, trl.SFTConfig("trl", **usual), train_dataset=data, processing_class=processor
    )

    def loss_of(numbers):
        return trainer.compute_loss(model, trainer.data_collator([data[n] for n in numbers]))

    assert_follows(options_for("model", write_rows(Path("trl.jsonl"), rows)), model, loss_of)


@pytest.mark.parametrize("kind", ["idefics3", "gemma3", "gemma4", "qwen3_vl", "qwen3_5"])
def test_an_answer_is_the_one_that_transformers_generates(kind):
    model, processor = save_vision_model(kind, initializer_range=0.3)
    names, asked = ["red1.png", "blue0.png"], talk([IMAGE, IMAGE, text("Hue?")])
    inputs = processed(processor, asked, names, add_generation_prompt=True)
    made = model.eval().generate(**inputs, max_new_tokens=6, do_sample=False)[
        0, inputs["input_ids"].shape[1] :
    ]
    shown = (f"--image={name}" for name in names)
    (found,) = records("predict", "model", "Hue?", *shown, "--max-new-tokens", "6")
    assert found["output"] == processor.decode(made, skip_special_tokens=True)


def test_an_adapter_learns_the_colours_and_each_image_is_encoded_once(monkeypatch):
    save_vision_model("idefics3", initializer_range=0.1)
    seen, alone = [], Pictures.alone
    monkeypatch.setattr(
        Pictures,
        "alone",
        lambda self, image: (seen.append(image.getpixel((0, 0))), alone(self, image))[1],
    )
    job = ["model", "rows.jsonl", "--eval", "rows.jsonl", "--batch-size", "6"]
    invoke("train", *job, "--out", "run", "--steps", "150", "--lr", "0.01", "--eval-every", "200")
    assert sum(pixel in COLOURS.values() for pixel in seen) == len(ROWS)
    assert evaluated("run", "rows.jsonl", "--generate")["exact_match"] == 1
    assert [line["output"] for line in records("predict", "run", "--file", "rows.jsonl")][::2] == [
        *COLOURS
    ]
    base = transformers.AutoModelForImageTextToText.from_pretrained("model")
    adapted = peft.PeftModel.from_pretrained(base, "run")
    assert not [
        name for name, _ in adapted.named_parameters() if "lora" in name and "vision" in name
    ]
    invoke("export", "run", "--format", "merged", "--out", "merged")
    processor = transformers.AutoProcessor.from_pretrained("merged")
    merged = transformers.AutoModelForImageTextToText.from_pretrained("merged")
    total, count = summed_loss(merged, processor, ROWS[0])
    assert (total / count).item() == pytest.approx(
        evaluated("run", "rows.jsonl", "--limit", "1")["loss"], abs=1e-4
    )
    assert "will take about" in invoke("plan", *job)


def test_a_result_keeps_the_settings_for_videos():
    save_vision_model("qwen3_vl")
    invoke("train", "model", "rows.jsonl", "--out", "run")
    assert json.loads(Path("run/processor_config.json").read_text())["video_processor"] == VIDEOS
    assert evaluated("run", "rows.jsonl")["examples"] == len(ROWS)


def test_eval_resizes_images_as_training_does():
    save_vision_model("idefics3")
    job = ("model", "rows.jsonl", "--image-size", "16")
    invoke("train", *job, "--eval", "rows.jsonl", "--precision", "float32", "--out", "run")
    start = json.loads(Path("run/details.json").read_text())["start"]["eval_loss"]
    assert evaluated(*job)["loss"] == pytest.approx(start, abs=1e-5)
    assert evaluated(*job[:2])["loss"] != pytest.approx(start, abs=1e-5)


def test_a_run_resumes_bit_for_bit():
    save_vision_model("llava")
    assert_resumes("model", "mixed.jsonl", "--samples", "1")
    assert json.loads(Path("whole/details.json").read_text())["samples"][0]["expected"]


def layouts():
    held = Path("red0.png").read_bytes()
    encoded, answer = base64.b64encode(held).decode(), {"role": "assistant", "content": "red"}
    shared = [{"from": "human", "value": "<image>\nHue?"}, {"from": "gpt", "value": "red"}]

    def inline(part):
        return {"messages": [{"role": "user", "content": [part, text("Hue?")]}, answer]}

    yield {"conversations": shared, "image": "red0.png"}
    yield {"messages": [{"role": "user", "content": "<image>Hue?"}, answer], "images": ["red0.png"]}
    yield {"prompt": "Hue?", "completion": "red", "image": {"bytes": held, "path": "gone.png"}}
    yield inline({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}})
    yield inline({"type": "image", "source": {"type": "base64", "data": encoded}})
    yield inline({"type": "image", "image": "red0.png"})


def test_each_layout_gives_the_same_example():
    save_vision_model("llava")
    wanted = records("preview", "model", str(write_rows(Path("one.jsonl"), [ROWS[4]])))
    for row in layouts():
        if "prompt" in row:
            parquet.write_table(pa.Table.from_pylist([row]), path := "row.parquet")
        else:
            path = str(write_rows(Path("row.jsonl"), [row]))
        assert records("preview", "model", path) == wanted


def test_a_url_is_fetched_only_when_that_is_asked_for():
    save_vision_model("llava")
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), partial(Handler, directory=Path.cwd())) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/red0.png"
        write_rows(Path("row.jsonl"), [ROWS[0] | {"images": [url]}])
        with pytest.raises(SnugfitError, match="add --fetch-urls"):
            invoke("preview", "model", "row.jsonl")
        assert not asked
        assert "with 1 image" in invoke("preview", "model", "row.jsonl", "--fetch-urls")
        server.shutdown()


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (["gone.png"], [], "there is no file"),
        (["rows.jsonl"], [], "cannot read the image .*not in a format that is known"),
        (["red0.png"] * 2, [], "it has 1 image mark and 2 images"),
        ([], [], "it has 1 image mark and 0 images"),
        (["red1.png"], ["--max-length", "24"], "its images do not fit in 24 tokens"),
    ],
)
def test_a_bad_row_is_named(images, options, message):
    save_vision_model("idefics3")
    write_rows(Path("bad.jsonl"), [MIXED[-1], ROWS[0] | {"images": images}, ROWS[0]])
    with pytest.raises(SnugfitError, match=f"line 2: {message}"):
        invoke("preview", "model", "bad.jsonl", *options)
