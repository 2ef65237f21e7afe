"""Tiny encoders of text and of images, saved as transformers saves them, and data to classify."""

import csv

import numpy as np
import torch
import transformers
from PIL import Image
from tiny_hub import byte_tokenizer

COLOURS = {"blue": (0, 0, 220), "green": (0, 220, 0), "red": (220, 0, 0)}


def save_encoder(folder, kind=transformers.BertModel, **changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 512, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=257, num_hidden_layers=3, max_position_embeddings=64, **sizes | changes
    )
    kind(config).save_pretrained(folder)
    byte_tokenizer(None).save_pretrained(folder)
    return folder


def save_resnet(folder, labels=3):
    torch.manual_seed(0)
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 16], "depths": [1, 1], "num_labels": labels}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    model.save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    return folder


def write_table(path, rows, **options):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **options).writerows(rows)
    return path


def words(count=12, labels=("aa", "bb", "cc")):
    """Each text is mostly its label's letter."""
    rows = [(f"{label[0] * (3 + n % 4)} {n}", label) for label in labels for n in range(count)]
    return [("Text", "Category"), *rows]


def write_images(folder, count=6):
    generator = np.random.default_rng(count)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = colour + generator.integers(35, size=(20, 20 + number, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number}.PNG")
    return folder
