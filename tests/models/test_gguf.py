"""A model survives the way to GGUF and back, and llama.cpp gives the same results on the file."""

import json
import random
import struct
from pathlib import Path

import gguf
import pytest
import tokenizers
import torch
import transformers
from commands import invoke, job, workplace  # noqa: F401
from emulation import NAMES, use
from llama_cpp import FAMILIES, TEXT, eager_perplexity, perplexity, run, save_family
from oracle import assert_same
from runs import run as train
from tiny_hub import save_model, sums, tiny_decoder, write_rows

import snugfit
from snugfit.errors import UsageError
from snugfit.models import model_files
from snugfit.models.adapters import add_lora
from snugfit.models.experts import stack_names
from snugfit.models.gguf_format import reading, rounding, vocabulary
from snugfit.models.gguf_format.header import Entry, GgufHeader
from snugfit.models.gguf_format.modelfile import modelfile
from snugfit.models.model_files import Source
from snugfit.weights.gguf_blocks import GgufBlocks
from snugfit.weights.storage import FileBytes, WeightsFile

Kind = gguf.GGMLQuantizationType
BLOCK_KINDS = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K MXFP4 IQ4_XS"


def exported(name="model", quantization="F32", out="out"):
    options = {"quantization": quantization, "adapter_only": quantization is None}
    snugfit.export(name, out=out, format="gguf", **options)
    return next(Path(out).glob("*.gguf"))


def with_adapter(family, layers="all-linear"):
    save_family(Path("model"), family)
    base = snugfit.load("model")
    model = add_lora(base, 4, 8, 0.0, [layers, *(["experts"] if stack_names(base) else [])])
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.data.normal_(std=0.15)
    model.save_pretrained("adapter")
    return model.eval()


def tokenizer_of(name):
    return model_files.load_tokenizer(Source(str(name)))


@pytest.mark.parametrize("kernels", [None, *NAMES])
@pytest.mark.parametrize("name", BLOCK_KINDS.split())
@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
def test_any_bytes_unpack_as_the_gguf_package_has_them(monkeypatch, kernels, name):
    use(kernels, monkeypatch)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[Kind[name]]
    blocks = torch.randint(256, (53, 768 // block_size * block_bytes), dtype=torch.uint8)
    blocks.numpy().tofile("blocks")
    stored = FileBytes(WeightsFile(Path("blocks")), 0, torch.uint8, blocks.shape)
    found = GgufBlocks(stored, Kind[name]).tensor((53, 768))
    expected = torch.from_numpy(gguf.dequantize(blocks.numpy(), Kind[name]))
    assert found.read().nan_to_num().equal(expected.nan_to_num())
    narrow = found[2:].read_into(torch.empty(51, 768, dtype=torch.bfloat16))
    assert narrow.allclose(expected[2:].bfloat16(), rtol=0, atol=2e-38, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "error"),
    [("Q4_K", 0.075), ("Q5_K", 0.038), ("Q6_K", 0.019), ("Q4_0", 0.09), ("Q5_0", 0.045)],
)
def test_rounding_is_about_as_near_as_its_bits_allow(name, error):
    rows = torch.randn(64, 512) * torch.rand(64, 1) / 10
    rows[0], rows[1] = 0, -0.5
    packed = rounding.quantize(rows, Kind[name]).numpy()
    found = torch.from_numpy(gguf.dequantize(packed, Kind[name]))
    assert ((found - rows).norm(dim=1) <= 1.2 * error * rows.norm(dim=1)).all()
    assert (found - rows)[2:].norm() <= error * rows[2:].norm()


@pytest.mark.parametrize("quantization", ["Q4_0", "Q5_0", "Q4_K_M", "Q6_K"])
def test_a_small_adapter_survives_being_rounded_as_its_base_was(quantization):
    save_family(Path("model"), "llama", hidden_size=256, intermediate_size=256)
    base = snugfit.load(exported(quantization=quantization, out="base"))
    before = {name: weight.detach().clone() for name, weight in base.named_parameters()}
    layer = (
        (model := add_lora(base, 4, 4, 0.0, ["up_proj"]))
        .base_model.model.model.layers[0]
        .mlp.up_proj
    )
    layer.lora_B.default.weight.data.normal_(std=0.01)
    model.save_pretrained("adapter", save_embedding_layers=False)
    after = snugfit.load(exported("adapter", quantization)).state_dict()
    change, name = layer.get_delta_weight("default").detach(), "model.layers.0.mlp.up_proj.weight"
    kept = ((after[name] - before[name]) * change).sum() / change.square().sum()
    assert 0.7 < kept < 1.3
    assert after["lm_head.weight"].equal(before["lm_head.weight"])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_is_read_back_as_it_was(family):
    model = save_family(Path("model"), family)
    found = snugfit.load(path := exported())
    assert_same(found.state_dict(), model.state_dict(), 1e-6)
    expected = eager_perplexity(model, tokenizer_of("model"))
    assert eager_perplexity(found, tokenizer_of(path)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_gives_the_results_of_the_merged_model_and_of_the_adapter(family):
    expected = eager_perplexity(with_adapter(family), tokenizer_of("model"))
    assert perplexity(exported("adapter")) == pytest.approx(expected, rel=2e-3)
    if family == "gemma4":
        with pytest.raises(snugfit.SnugfitError, match="per_layer_model_projection"):
            exported("adapter", None, "refused")
        expected = eager_perplexity(with_adapter(family, "q_proj"), tokenizer_of("model"))
    adapter, base = exported("adapter", None, "alone"), exported("model", out="base")
    assert perplexity(base, "--lora", adapter) == pytest.approx(expected, rel=2e-3)
    assert perplexity(base) != pytest.approx(expected, rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("maker", ["llama.cpp", "snugfit"])
@pytest.mark.parametrize("quantization", ["Q4_K_M", "Q5_K_M", "Q4_0"])
def test_a_quantized_file_gives_llama_cpps_results(maker, quantization):
    save_family(Path("model"), "qwen3", hidden_size=256, intermediate_size=288)
    path = exported(quantization=quantization) if maker == "snugfit" else Path("own.gguf")
    if maker == "llama.cpp":
        run("llama-quantize", exported(), path, quantization)
    found = eager_perplexity(snugfit.load(path), tokenizer_of(path))
    assert perplexity(path) == pytest.approx(found, rel=0.05)


@pytest.mark.slow
def test_a_model_that_llama_cpp_has_split_opens_and_a_missing_part_is_named():
    model = save_family(Path("model"), "llama")
    run("llama-gguf-split", "--split-max-tensors", 8, exported(), "m")
    assert_same(snugfit.load("m-00001-of-00003.gguf").state_dict(), model.state_dict())
    Path("m-00003-of-00003.gguf").unlink()
    with pytest.raises(snugfit.SnugfitError, match=r"m-00003-of-00003\.gguf, which is a part of"):
        snugfit.load("m-00001-of-00003.gguf")


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_the_command_trains_on_a_file_as_on_its_numbers_and_exports_the_result(family):
    save_family(Path("model"), family)
    write_rows(Path("sums.jsonl"), sums())
    snugfit.load(path := exported(quantization="Q4_0")).save_pretrained("plain")
    tokenizer_of("model").save_pretrained("plain")
    options = {"data": "sums.jsonl", "steps": 3, "lr": 0.01, "precision": "float32"}
    (found, said), (expected, _) = (
        train(job(str(name), out=out, **options)) for name, out in ((path, "a"), ("plain", "b"))
    )
    assert [m["loss"] for m in found] == pytest.approx([m["loss"] for m in expected], rel=1e-4)
    assert "export --format gguf" in said
    invoke("export", "a", "--format", "gguf", "--adapter-only", "--out", "alone")
    assert Path("alone/Modelfile").read_text().startswith(f'FROM "{path.resolve()}"\nADAPTER ./')
    invoke("export", "a", "--format", "gguf", "--quantization", "F32", "--out", "merged")
    losses = (invoke("eval", m, "sums.jsonl", "--json") for m in ("a", "merged/model.gguf"))
    first, second = (json.loads(said)["loss"] for said in losses)
    assert first == pytest.approx(second, rel=1e-4)


def test_a_file_in_a_hub_repository_is_pinned_to_its_commit(monkeypatch):
    save_family(Path("model"), "llama")
    (folder := Path("snapshots/0123abc/Q8").absolute()).mkdir(parents=True)
    exported().rename(folder / "m.gguf")
    asked = []

    def download(repository, name, revision, local_files_only):
        asked.append((repository, name))
        return folder / "m.gguf"

    monkeypatch.setattr(model_files, "hf_hub_download", download)
    assert model_files.pinned(Source(name := "owner/repo/Q8/m.gguf")) == Source(name, "0123abc")
    assert snugfit.load(name).config.model_type == "llama"
    assert set(asked) == {("owner/repo", "Q8/m.gguf")}


def pieces_tokenizer(kind):
    words = ["▁", *"abcdefghijklmnopqrstuvwxyz", "th", "▁th", "▁the", "is", "▁is", "es", "est"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *words]
    merges = [
        ("t", "h"),
        ("▁", "th"),
        ("▁th", "e"),
        ("i", "s"),
        ("▁", "is"),
        ("e", "s"),
        ("es", "t"),
    ]
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    return kind(vocab={token: n for n, token in enumerate(tokens)}, merges=merges, **named)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["LlamaTokenizer", "GemmaTokenizer"])
def test_a_sentencepiece_tokenizer_gives_the_same_tokens_everywhere(kind):
    save_family(Path("model"), "llama", vocab_size=300)
    pieces_tokenizer(getattr(transformers, kind)).save_pretrained("model")
    text, path = f"the {TEXT} thé  best", exported()
    expected = tokenizer_of("model")(text)["input_ids"]
    assert tokenizer_of(path)(text)["input_ids"] == expected
    assert str(expected) in run("llama-tokenize", "-m", path, "-p", text, "--ids")


def test_the_known_ways_to_split_a_text_are_the_ones_that_transformers_has():
    for kind, name in (("Qwen2Tokenizer", "qwen2"), ("Qwen3_5Tokenizer", "qwen35")):
        tokens = {"a": 0, "<|endoftext|>": 1, "aa": 2}
        tokenizer = getattr(transformers, kind)(vocab=tokens, merges=[("a", "a")])
        found = vocabulary.metadata_for(tokenizer, 3, [1], "qwen3", "it")
        assert found["tokenizer.ggml.pre"] == name


def test_a_modelfile_keeps_the_templates_text_as_text():
    save_family(Path("model"), "llama")
    (tokenizer := tokenizer_of("model")).chat_template += '{{ \'"""{{\' }}\n'
    lines = modelfile(["FROM ./model.gguf"], tokenizer, [0], adds_bos=False).splitlines()
    assert (lines[0], lines[2]) == ("FROM ./model.gguf", 'PARAMETER stop "</s>"')
    assert lines[1].count('"""') == 2
    assert r'{{ if $last }}{{ "</s><assistant>\x22\x22\x22{{" }}{{ else }}' in lines[1]


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("gpt_neox", {}, "gpt_neox model, which snugfit cannot write as GGUF"),
        ("llama", {"hidden_act": "relu"}, "hidden_act='relu', where llama.cpp would use 'silu'"),
        ("mistral", {"sliding_window": 8}, "sliding_window=8"),
    ],
)
def test_what_llama_cpp_would_run_otherwise_is_refused_by_name(kind, changes, message):
    save_model(Path("model"), tiny_decoder(kind, **changes))
    with pytest.raises(snugfit.SnugfitError, match=message):
        exported()
    assert not list(Path("out").glob("*.gguf"))


def replaced(data, before, number, skipped=0, code="<Q"):
    at = data.index(before) + len(before) + skipped
    return data[:at] + struct.pack(code, number) + data[at + struct.calcsize(code) :]


EMBEDDING = b"token_embd.weight"
DAMAGE = {
    "does not begin as one": lambda data: b"<html>" + data,
    "unknown version 9": lambda data: replaced(data, b"GGUF", 9, code="<I"),
    "ends before its tensor": lambda data: data[:-100],
    "header is cut short": lambda data: data[:3000],
    "claims 1,099,511,627,776 items": lambda data: replaced(data, b"GGUF", 2**40, 4),
    "ends before its tensor 'token_embd": lambda data: replaced(data, EMBEDDING, 2**50, 4),
    "the type number 999": lambda data: replaced(data, EMBEDDING, 999, 20, "<I"),
    "sizes that no model has": lambda data: replaced(data, b"block_count", 10**6, 4, "<I"),
    "architecture 'alpac'": lambda data: data.replace(b"llama", b"alpac"),
    "would be run without": lambda data: data.replace(b"0.ffn_norm.weight", b"0.ffn_gain.weight"),
    "its metadata asks for": lambda data: replaced(data, b"feed_forward_length", 32, 4, "<I"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_is_named(message):
    save_family(Path("model"), "llama")
    Path("bad.gguf").write_bytes(DAMAGE[message](exported().read_bytes()))
    with pytest.raises(snugfit.SnugfitError, match=message):
        snugfit.load("bad.gguf")


@pytest.mark.filterwarnings("ignore")
def test_a_header_with_random_damage_opens_or_is_refused_cleanly():
    save_family(Path("model"), "qwen3_5_moe")
    data, draw, refusals = exported(quantization="Q4_0").read_bytes(), random.Random(0), 0
    vocabulary_start, table = data.index(b"tokenizer.ggml"), data.index(EMBEDDING)
    places = [*range(vocabulary_start + 200), *range(table - 400, table + 2500)]
    for number in range(150):
        damaged = bytearray(data)
        damaged[draw.choice(places)] = draw.choice([0, 1, 127, 255, draw.randrange(256)])
        (path := Path(f"{number}.gguf")).write_bytes(damaged)
        try:
            snugfit.load(path), tokenizer_of(path)
        except snugfit.SnugfitError:
            refusals += 1
        path.unlink()
    assert 50 < refusals < 150


def test_matrices_that_a_newer_file_has_joined_are_told_apart():
    model = save_family(Path("model"), "qwen3_5")
    header = model_files.gguf_header(Source(str(exported())))
    tensors = dict(header.tensors)
    for first, second in (("attn_qkv", "attn_gate"), ("ssm_beta", "ssm_alpha")):
        parts = [tensors.pop(f"blk.0.{kind}.weight").stored.read() for kind in (first, second)]
        (joined := torch.cat(parts)).numpy().tofile(first)
        stored = FileBytes(WeightsFile(Path(first)), 0, torch.uint8, joined.shape)
        entry = Entry(Kind.F32, (len(joined), 64), stored)
        tensors[f"blk.0.{reading._JOINED[first]}.weight"] = entry
    found = reading.weights_of(GgufHeader(header.metadata, tensors), model, "it")
    assert_same(found, {name: model.state_dict()[name] for name in found}, 1e-6)
    assert sum("in_proj" in name for name in found) == 4


def test_a_vocabulary_of_bytes_with_no_merges_is_refused():
    core = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    with pytest.raises(UsageError, match=r"The tokenizer of toy .* --format merged"):
        vocabulary.metadata_for(tokenizer, 2, [1], "llama", "toy")
