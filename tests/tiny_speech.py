"""Tiny speech models, and clips whose tones stand for letters."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tiny_classifiers import write_table
from tiny_hub import byte_tokenizer

RATE = 16000
TEXTS = ["ab", "b a", "abc", "c", "ca b", "bb", "cab", "a"]
MARKS = ["<|startoftranscript|>", "<|en|>", "<|fr|>", "<|transcribe|>", "<|notimestamps|>"]


def tones(text, rate=RATE):
    times = np.arange(rate // 5) / rate
    waves = [0.5 * np.sin(2 * np.pi * 400 * (1 + "abc".find(sign)) * times) for sign in text]
    return np.concatenate(waves).astype(np.float32)


def write_clips():
    soundfile = pytest.importorskip("soundfile")
    Path("clips").mkdir()
    for number, text in enumerate(TEXTS):
        soundfile.write(f"clips/{number}.wav", tones(text), RATE, "FLOAT")
    rows = [(f"{number}.wav", text) for number, text in enumerate(TEXTS)]
    write_table(Path("clips/metadata.csv"), [("file_name", "transcription"), *rows])


def save_whisper():
    torch.manual_seed(0)
    tokenizer = byte_tokenizer(None)
    tokenizer.add_special_tokens({"additional_special_tokens": MARKS})
    # In Whisper's vocabulary, the end of text comes after all the plain tokens.
    tokenizer.add_special_tokens({"eos_token": "<|endoftext|>"})
    start, english, french, task, timeless, end = range(257, 263)
    sizes = {
        f"{side}_{name}": n
        for side in ("encoder", "decoder")
        for name, n in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 64))
    }
    ids = {
        "decoder_start_token_id": start,
        "eos_token_id": end,
        "pad_token_id": end,
        "bos_token_id": end,
    }
    config = transformers.WhisperConfig(
        vocab_size=263, d_model=32, max_source_positions=50, max_target_positions=32, **sizes, **ids
    )
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=True,
        lang_to_id={"<|en|>": english, "<|fr|>": french},
        task_to_id={"transcribe": task},
        no_timestamps_token_id=timeless,
        **ids,
    )
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    for part in (model, tokenizer, extractor):
        part.save_pretrained("model")
    return model, tokenizer, extractor


def save_wav2vec2(kind=transformers.Wav2Vec2ForCTC):
    torch.manual_seed(0)
    none = (
        "hidden_dropout",
        "attention_dropout",
        "activation_dropout",
        "final_dropout",
        "layerdrop",
        "mask_time_prob",
    )
    config = transformers.Wav2Vec2Config(
        vocab_size=8,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        conv_dim=(16, 16),
        conv_kernel=(32, 20),
        conv_stride=(16, 20),
        num_conv_pos_embedding_groups=2,
        num_conv_pos_embeddings=8,
        **dict.fromkeys(none, 0.0),
    )
    (model := kind(config)).save_pretrained("model")
    (extractor := transformers.Wav2Vec2FeatureExtractor()).save_pretrained("model")
    if kind is not transformers.Wav2Vec2ForCTC:
        return None
    Path("vocab.json").write_text(
        json.dumps({t: n for n, t in enumerate(["<pad>", "<s>", "</s>", "<unk>", *"|ABC"])})
    )
    (tokenizer := transformers.Wav2Vec2CTCTokenizer("vocab.json")).save_pretrained("model")
    return model, tokenizer, extractor
