"""Whisper and CTC models, on tones that stand for letters."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import soundfile
import torch
import transformers
from commands import invoke, workplace  # noqa: F401
from following import assert_follows, assert_resumes, evaluated, options_for, records
from pyarrow import parquet
from runs import prepare
from tiny_classifiers import write_table
from tiny_hub import byte_tokenizer, write_rows

from snugfit import SnugfitError
from snugfit.tasks.speech.transcribing import words_of

pytestmark = pytest.mark.filterwarnings("ignore:.*eagerly:snugfit.SnugfitWarning")
RATE = 16000
TEXTS = ["ab", "b a", "abc", "c", "ca b", "bb", "cab", "a"]
MARKS = ["<|startoftranscript|>", "<|en|>", "<|fr|>", "<|transcribe|>", "<|notimestamps|>"]


def tones(text, rate=RATE):
    times = np.arange(rate // 5) / rate
    waves = [0.5 * np.sin(2 * np.pi * 400 * (1 + "abc".find(sign)) * times) for sign in text]
    return np.concatenate(waves).astype(np.float32)


@pytest.fixture(autouse=True)
def files(workplace):  # noqa: F811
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


def padded(labels):
    return torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, labels)], True, -100)


def test_whisper_follows_transformers():
    model, tokenizer, extractor = save_whisper()

    def loss_of(rows):
        inputs = extractor([tones(TEXTS[n]) for n in rows], sampling_rate=RATE, return_tensors="pt")
        texts = [f"<|fr|><|transcribe|><|notimestamps|> {TEXTS[n]}<|endoftext|>" for n in rows]
        return model(**inputs, labels=padded(tokenizer(texts)["input_ids"])).loss

    assert_follows(options_for("model", "clips", language="French"), model, loss_of)


def test_whisper_learns_to_transcribe_as_transformers_then_does():
    _, tokenizer, extractor = save_whisper()
    job = ["model", "clips", "--full", "--eval", "clips"]
    assert "will take about" in invoke("plan", *job)
    said = invoke(
        "train",
        *job,
        "--out",
        "run",
        "--lr",
        "0.005",
        "--steps",
        "120",
        "--eval-every",
        "200",
        "--samples",
        "1",
    )
    assert "The language seems to be" in said
    details = json.loads(Path("run/details.json").read_text())
    assert details["start"]["eval_wer"] > 0.9 > 0.3 > evaluated("run", "clips")["wer"]
    assert details["samples"][0]["after"] == TEXTS[0]
    model = transformers.WhisperForConditionalGeneration.from_pretrained("run")
    inputs = extractor([*map(tones, TEXTS)], sampling_rate=RATE, return_tensors="pt")
    wanted = tokenizer.batch_decode(
        model.generate(**inputs, max_new_tokens=20), skip_special_tokens=True
    )
    assert [line["output"] for line in records("predict", "run", "clips")] == [
        *map(str.strip, wanted)
    ]


def test_a_ctc_model_follows_transformers():
    model, tokenizer, extractor = save_wav2vec2()
    model.freeze_feature_encoder()
    model.config.ctc_loss_reduction = "mean"

    def loss_of(rows):
        padding = {"padding": True, "pad_to_multiple_of": RATE, "return_tensors": "pt"}
        inputs = extractor([tones(TEXTS[n]) for n in rows], sampling_rate=RATE, **padding)
        return model(
            **inputs, labels=padded(tokenizer([TEXTS[n].upper() for n in rows])["input_ids"])
        ).loss

    assert_follows(options_for("model", "clips", batch_size=3), model, loss_of)


def test_a_model_with_no_vocabulary_gets_the_datas():
    save_wav2vec2(transformers.Wav2Vec2Model)
    said = invoke(
        "train",
        "model",
        "clips",
        "--out",
        "run",
        "--steps",
        "150",
        "--lr",
        "0.004",
        "--holdout",
        "0",
    )
    assert "a new head for the data's 8 letters" in said
    assert evaluated("run", "clips")["wer"] < 0.8
    invoke("export", "run", "--format", "merged", "--out", "merged")
    pipeline = transformers.pipeline("automatic-speech-recognition", "merged")
    samples = np.pad(tones("cab"), (0, 2 * RATE // 5))
    soundfile.write("second.wav", samples, RATE, "FLOAT")
    assert invoke("predict", "run", "second.wav").strip() == pipeline(samples)["text"]


@pytest.mark.parametrize("save", [save_whisper, save_wav2vec2])
def test_a_run_resumes_bit_for_bit(save):
    save()
    assert_resumes("model", "clips", "--batch-size", "4")


@pytest.mark.parametrize(
    ("suffix", "rate", "tolerance"),
    [("flac", 44100, 0.02), ("ogg", 22050, 0.05), ("mp3", 48000, 0.05), ("wav", 8000, 0.02)],
)
def test_each_format_and_rate_gives_the_same_sound(suffix, rate, tolerance):
    save_whisper()
    soundfile.write(f"a.{suffix}", np.stack([tones("abc", rate)] * 2, 1), rate)
    rows = [{"audio": {"bytes": Path(f"a.{suffix}").read_bytes(), "path": "gone"}, "text": "abc"}]
    parquet.write_table(pa.Table.from_pylist(rows), "rows.parquet")
    (samples,) = prepare(
        options_for("model", "rows.parquet", language="en"), print
    ).examples.samples_of([0])
    assert np.abs(samples - tones("abc")).mean() < tolerance


@pytest.mark.parametrize(
    ("clip", "message"),
    [
        ("gone.wav", "there is no file"),
        ("clips/metadata.csv", "cannot read the clip .*Save it as WAV"),
        ("long.wav", r"the clip .*long.wav has 1.2 s .* takes up to 1 s"),
        ("https://example.invalid/a.wav", "it names the URL .* add --fetch-urls"),
        ({"array": "no"}, "its clip must have an 'array'"),
    ],
)
def test_a_bad_clip_is_named_with_its_row(clip, message):
    save_whisper()
    soundfile.write("long.wav", tones("abcabc"), RATE)
    write_rows(
        Path("bad.jsonl"), [{"audio": audio, "text": "a"} for audio in ("clips/0.wav", clip)]
    )
    with pytest.raises(SnugfitError, match=f"line 2: {message}"):
        invoke("preview", "model", "bad.jsonl")
    assert "[[" in invoke("preview", "model", "bad.jsonl", "--skip-bad-rows")


def test_case_and_punctuation_are_no_errors():
    assert words_of("It\N{RIGHT SINGLE QUOTATION MARK}s well-known, Élan!") == words_of(
        "ITS WELL KNOWN élan"
    )
