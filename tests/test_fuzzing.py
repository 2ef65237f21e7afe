"""Whatever a parser is given, it reads it or raises a `SnugfitError`.

Records are signed again after they are spoilt, so that more than their checksums is tried. For a
longer search, run these with `--hypothesis-profile thorough`.
"""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import transformers
from commands import invoke
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import SMALLEST, squared
from tiny import blocks
from tiny_hub import byte_tokenizer
from torch import nn

import snugfit
from snugfit.checkpoint import versioned_json
from snugfit.compiler import autotuning, disk_cache
from snugfit.data.causal_examples import read_examples
from snugfit.data.dataset_files import DataFiles
from snugfit.data.formats.files import ReadOptions
from snugfit.display import libraries
from snugfit.models import manifests
from snugfit.sizes import parse_rate, parse_size
from snugfit.tasks.registry import task_of

pytestmark = pytest.mark.filterwarnings("ignore")

FIXTURES = Path(__file__).with_name("fixtures")
# Each of these examples opens a model.
FEWER = settings(max_examples=settings.default.max_examples // 5)
FIELDS = "text prompt completion question answer instruction input output messages conversations"
OF_TURNS = "role content from value user assistant system human gpt tool tool_calls type name"
WORDS = st.sampled_from([*FIELDS.split(), *OF_TURNS.split()])
SIZES = st.from_regex(r"\s?\d{0,400}\.?\d?\s?[kKmMgGtT]?i?(b|B|bit|B/s)?", fullmatch=True)
LEAVES = st.sampled_from([None, True, -1, 0, 1, 3, 2**40, 1e99, float("nan"), "", "../x", "\ud800"])
JSON = st.recursive(
    LEAVES | WORDS | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)
TURNS = st.lists(st.fixed_dictionaries({"role": WORDS, "content": JSON}) | JSON, max_size=3)
ROWS = st.dictionaries(WORDS, JSON, max_size=3) | st.fixed_dictionaries({"messages": TURNS})
MARKS = [b"text", b"prompt", b"answer", b"a b", *(bytes([c]) for c in b'",;\t\n\r{}[]:\\\0\xff')]


def spoil(data, record):
    """Changes or removes one thing in it, at any depth."""
    holder = record
    while True:
        keys = list(holder) if isinstance(holder, dict) else range(len(holder))
        key = data.draw(st.sampled_from(keys))
        is_tree = isinstance(holder[key], dict | list) and holder[key]
        if not (is_tree and data.draw(st.integers(0, 4))):
            break
        holder = holder[key]
    if data.draw(st.integers(0, 3)):
        holder[key] = data.draw(LEAVES | JSON)
    else:
        del holder[key]


def spoil_file(data, path):
    lines = path.read_text().splitlines() if path.suffix == ".jsonl" else [path.read_text()]
    found = [*map(json.loads, lines)]
    record = data.draw(st.sampled_from(found))
    is_signed = record.pop("checksum", None)
    spoil(data, record)
    if is_signed:
        record["checksum"] = versioned_json._checksum_of(record)
    path.write_text("".join(json.dumps(record) + "\n" for record in found))


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    def copy(name):
        monkeypatch.chdir(tmp_path)
        shutil.rmtree(tmp_path / name, ignore_errors=True)
        monkeypatch.chdir(shutil.copytree(FIXTURES / name, tmp_path / name))

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(libraries, "quieten", lambda: None)
    return copy


@given(st.text() | SIZES)
def test_sizes_and_rates(text):
    with suppress(snugfit.SnugfitError):
        assert (size := parse_size(text)) == "min" or size >= 1
    with suppress(snugfit.SnugfitError):
        assert 0 < parse_rate(text) < float("inf")


def assert_read_or_refused(path, tokenizer, skips):
    with suppress(snugfit.SnugfitError):
        data = DataFiles.at(path, ReadOptions(None, None, None, skips, (), None), True)
        assert 0 < read_examples(data, tokenizer, 64).lengths().max() <= 64


@given(st.lists(ROWS, min_size=1, max_size=3), st.booleans())
def test_layouts_of_rows(tmp_path, tokenizer, rows, skips):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert_read_or_refused(tmp_path / "rows.jsonl", tokenizer, skips)


@given(
    st.sampled_from(["csv", "tsv", "json", "jsonl", "txt", "parquet", "xlsx", "csv.gz"]),
    st.lists(st.sampled_from(MARKS), max_size=30).map(b"".join) | st.binary(max_size=40),
    st.booleans(),
)
def test_the_bytes_of_a_data_file(tmp_path, tokenizer, suffix, contents, skips):
    (tmp_path / f"rows.{suffix}").write_bytes(contents)
    assert_read_or_refused(tmp_path / f"rows.{suffix}", tokenizer, skips)


@FEWER
@given(st.data())
def test_a_quantized_folder(copy_of, data):
    copy_of("quantized-format-1")
    Path("model/snugfit.json").unlink()
    spoil_file(data, Path("model/quantization.json"))
    with suppress(snugfit.SnugfitError):
        assert snugfit.load("model")(torch.tensor([[1, 2]])).logits.shape[:2] == (1, 2)


@FEWER
@given(
    st.data(),
    st.sampled_from(
        [
            *("run.json", "details.json", "metrics.jsonl", "layers.jsonl", "snugfit.json"),
            *("template/snugfit.json", "checkpoints/step-000002/checkpoint.json"),
        ]
    ),
    st.sampled_from(
        [
            ("verify", "run"),
            ("report", "run"),
            ("export", "run", "--out", "out", "--format", "peft", "--base", "model", "--best"),
            ("predict", "run", "aa", "--base", "model"),
        ]
    ),
)
def test_a_runs_folder(copy_of, data, name, command):
    copy_of("classifier-format-1")
    spoil_file(data, Path("run", name))
    with suppress(snugfit.SnugfitError):
        assert isinstance(invoke(*command), str)


@given(st.data())
def test_a_checkpoint_that_is_restored(copy_of, data):
    copy_of("workers-checkpoint-format-1")
    spoil_file(data, Path("step-000004/checkpoint.json"))
    model = nn.Sequential(nn.Linear(8, 4), nn.GELU(), nn.Linear(4, 3))
    with suppress(snugfit.SnugfitError):
        snugfit.Checkpointer(".", model, torch.optim.AdamW(model.parameters())).restore()
        assert model(torch.ones(8)).isfinite().all()


@given(st.data())
def test_a_results_record_of_its_task(copy_of, data):
    copy_of("classifier-format-1")
    record = manifests.FORMAT.read(path := Path("run/snugfit.json"))
    spoil(data, record["usage"])
    manifests.FORMAT.write(path, record)
    with suppress(snugfit.SnugfitError):
        task = task_of(transformers.BertConfig(), manifests.read_manifest(Path("run")).usage)
        assert transformers.BertConfig(**task.config_changes()).num_labels == (
            len(getattr(task, "labels", ())) or 2
        )
        assert task.auto_class()


def small_loss():
    autotuning._measured.clear()
    torch.manual_seed(0)
    step = snugfit.TrainStep(blocks(1), loss_fn=squared, config=SMALLEST, exact=True)
    return step(torch.ones(8, 16))


@pytest.fixture
def cached():
    loss, (path,) = small_loss(), disk_cache.folder().iterdir()
    return loss, path, path.read_text()


@FEWER
@given(st.data())
def test_a_cached_plan_never_changes_a_result(cached, data):
    expected, path, text = cached
    record = json.loads(text)
    spoil(data, record["contents"])
    record["checksum"] = disk_cache.digest(json.dumps(record["contents"]))
    path.write_text(json.dumps(record))
    assert small_loss() == expected
