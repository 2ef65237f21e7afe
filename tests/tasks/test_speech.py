"""Whisper and CTC models, against transformers."""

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
from tiny_hub import write_rows
from tiny_speech import RATE, TEXTS, save_wav2vec2, save_whisper, tones, write_clips

from snugfit import SnugfitError
from snugfit.tasks.speech.transcribing import words_of

pytestmark = pytest.mark.filterwarnings("ignore:.*eagerly:snugfit.SnugfitWarning")


@pytest.fixture(autouse=True)
def files(workplace):  # noqa: F811
    write_clips()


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
        "train", *job, "--out=run", "--lr=0.005", "--steps=120", "--eval-every=200", "--samples=1"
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


def test_eval_hears_the_language_as_training_does():
    save_whisper()
    invoke("train", "model", "clips", "--eval", "clips", "--precision", "float32", "--out", "run")
    start = json.loads(Path("run/details.json").read_text())["start"]
    assert evaluated("model", "clips")["loss"] == pytest.approx(start["eval_loss"], abs=1e-5)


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


def test_an_adapter_opens_when_its_bases_extractor_does_not_name_its_class():
    save_wav2vec2()
    Path("model/preprocessor_config.json").write_text('{"sampling_rate": 16000}')
    invoke("train", "model", "clips", "--out", "run")
    assert len(records("predict", "run", "clips")) == len(TEXTS)


def test_a_model_with_no_vocabulary_gets_the_datas():
    save_wav2vec2(transformers.Wav2Vec2Model)
    said = invoke(
        "train", "model", "clips", "--out=run", "--steps=150", "--lr=0.004", "--holdout=0"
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
