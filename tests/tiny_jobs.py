"""A tiny job of each task that has passes or inputs of its own. Each gives `train`'s arguments."""

from pathlib import Path

from PIL import Image
from tiny_classifiers import COLOURS, save_encoder
from tiny_hub import save_model, sums, tiny_decoder, write_rows
from tiny_speech import save_wav2vec2, save_whisper, write_clips
from tiny_vision import save_vision_model


def with_rows(rows, *options):
    return "model", write_rows(Path("rows.jsonl"), rows).name, *options


def save_plain_encoder():
    save_encoder(Path("model"), hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)


def dpo(*options):
    save_model(Path("model"), tiny_decoder())
    rows = [{"prompt": f"{n} + {n}?", "chosen": f"{2 * n}", "rejected": "No!"} for n in range(14)]
    return with_rows(rows, *options)


def orpo():
    return dpo("--loss", "orpo")


def kto():
    save_model(Path("model"), tiny_decoder())
    return with_rows(
        [
            {"prompt": f"{n}?", "completion": "ab"[n % 2] * n, "label": n % 2 == 0}
            for n in range(1, 15)
        ]
    )


def distillation():
    save_model(Path("model"), tiny_decoder())
    save_model(Path("teacher"), tiny_decoder(hidden_size=48))
    return with_rows(sums(), "--teacher", "teacher")


def vision_language(*options):
    save_vision_model("llava")
    for name, colour in COLOURS.items():
        Image.new("RGB", (40, 20), colour).save(f"{name}.png")
    rows = [
        {"image": f"{name}.png", "prompt": "Hue" + "?" * n, "completion": name}
        for name in COLOURS
        for n in range(4)
    ]
    return with_rows(rows, *options)


def vision_tower():
    return vision_language("--train-towers")


def whisper():
    save_whisper(), write_clips()
    return "model", "clips"


def ctc():
    save_wav2vec2(), write_clips()
    return "model", "clips"


def embedding():
    save_plain_encoder()
    return with_rows([{"anchor": f"{n}?", "positive": f"It is {n}" + "!" * n} for n in range(14)])


def reranking():
    save_plain_encoder()
    rows = [
        {"query": f"{n}?", "passage": f"{n + other}" + "!" * n, "label": 1 - other}
        for n in range(8)
        for other in (0, 1)
    ]
    return with_rows(rows)


def token_classification():
    save_plain_encoder()
    rows = [
        {"tokens": [*["so"] * n, "Ann", "is"], "ner_tags": [*["O"] * n, "B-PER", "O"]}
        for n in range(12)
    ]
    return with_rows(rows)


JOBS = (
    *(dpo, orpo, kto, distillation, vision_language, vision_tower),
    *(whisper, ctc, embedding, reranking, token_classification),
)
