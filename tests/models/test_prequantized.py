"""Checkpoints that another tool has quantized are read in place, and train as their numbers do."""

import json

import pytest
import torch
import transformers
from emulation import NAMES, use
from oracle import assert_like_eager, assert_same
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tiny_hub import save_model, tiny_decoder
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import snugfit
from snugfit.models.loading import open_reference
from snugfit.models.model_reference import resolve
from snugfit.planner.passes import paging
from snugfit.weights import decoded_files
from snugfit.weights.fingerprints import fingerprint
from snugfit.weights.safetensors_io import stored_nbytes

SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}


def words(codes, bits, order=None):
    """Packs the last dimension into 32-bit words, the first code lowest."""
    runs = codes.long().unflatten(-1, (-1, 32 // bits))
    runs = runs[..., order] if order else runs
    return (runs << bits * torch.arange(32 // bits)).sum(-1).to(torch.int32)


def fp8(name, shape, block=None, end="_scale"):
    height, width = block or shape
    codes = torch.randn(shape).to(torch.float8_e4m3fn)
    scales = torch.rand(-(-shape[0] // height), -(-shape[1] // width)) / 20
    spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[: shape[0], : shape[1]]
    scales = scales if block else scales.reshape(())
    extra = {name.replace("weight", "input_scale"): torch.ones(())}
    return {name: codes, name + end: scales} | extra, codes.float() * spread


def by_outputs(name, shape, bits=4, bias=1, is_mixed=False, is_awq=False):
    (rows, columns), stem = shape, name.removesuffix("weight")
    codes, zeros = (torch.randint(2**bits, (n, rows)) for n in (columns, columns // 32))
    scales = (torch.rand(columns // 32, rows) / 2**bits / 10).half()
    groups = (torch.randperm if is_mixed else torch.arange)(columns) // 32
    order = [0, 2, 4, 6, 1, 3, 5, 7] if is_awq else None
    tensors = {
        "qweight": words(codes, 4, order) if is_awq else words(codes.T, bits).T.contiguous(),
        "qzeros": words((zeros - bias) % 2**bits, bits, order),
        "scales": scales,
    } | ({} if is_awq else {"g_idx": groups.int()})
    numbers = (codes - zeros[groups]) * scales.float()[groups]
    return {stem + end: tensor for end, tensor in tensors.items()}, numbers.T


def nf4(name, shape, is_nested=False):
    codes, table = torch.randint(16, (shape.numel(),), dtype=torch.uint8), torch.randn(16)
    state, scales = {"shape": shape, "blocksize": 64}, torch.rand(len(codes) // 64) / 20
    tensors = {"": (codes[::2] << 4 | codes[1::2])[:, None], ".quant_map": table, ".absmax": scales}
    if is_nested:
        inner = torch.randint(256, scales.shape, dtype=torch.uint8)
        steps, outer = torch.rand(256), torch.rand(-(-len(scales) // 20)) / 20
        scales = steps[inner.long()] * outer[torch.arange(len(scales)) // 20] + 0.01
        tensors |= {".absmax": inner, ".nested_quant_map": steps, ".nested_absmax": outer}
        state |= {"nested_blocksize": 20, "nested_offset": 0.01}
    tensors[".quant_state.bitsandbytes__nf4"] = torch.tensor([*json.dumps(state).encode()]).byte()
    numbers = table[codes.long()].view(-1, 64) * scales[:, None]
    return {name + end: tensor for end, tensor in tensors.items()}, numbers.view(shape)


def mxfp4(name, shape):
    experts, inputs, outputs = shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(118, 122, blocks.shape[:-1], dtype=torch.uint8)
    numbers = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, numbers


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [40, 24]}
FORMATS = {
    "FP8 by blocks": (BLOCKS, fp8, {"block": (40, 24), "end": "_scale_inv"}),
    "FP8 by rows": ({"quant_method": "fbgemm_fp8"}, fp8, {"block": (1, 999)}),
    "FP8 that is declared elsewhere": (None, fp8, {}),
    "GPTQ": (GPTQ, by_outputs, {}),
    "GPTQ in another order": (GPTQ, by_outputs, {"is_mixed": True}),
    "GPTQ's second form": (
        GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"},
        by_outputs,
        {"bits": 8, "bias": 0},
    ),
    "AWQ": (GPTQ | {"quant_method": "awq"}, by_outputs, {"bias": 0, "is_awq": True}),
    "NF4": (NF4, nf4, {}),
    "NF4 with nested scales": (NF4, nf4, {"is_nested": True}),
    "MXFP4": ({"quant_method": "mxfp4"}, mxfp4, {}),
}


def saved(folder, form):
    """A mixture with its projections quantized, and the model of their numbers."""
    settings, make, options = FORMATS[form]
    kind, experts = (
        ("gpt_oss", {}) if make is mxfp4 else ("qwen3_moe", {"moe_intermediate_size": 32})
    )
    model = tiny_decoder(kind, **SIZES, **experts, num_local_experts=4, num_experts_per_tok=2)
    tensors = load_file(path := save_model(folder, model) / "model.safetensors")
    quantized = {}
    for name, tensor in tensors.items():
        own = {name: tensor}
        if name.endswith("_proj" if make is mxfp4 else "_proj.weight"):
            own, numbers = make(name, tensor.shape, **options)
            tensors[name] = numbers.contiguous()
        quantized |= own
    save_file(tensors, path, {"format": "pt"})
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    path.unlink()
    save_file(quantized, path, {"format": "pt"})
    configure(folder, settings)
    return reference


def configure(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    declared = {"quantization_config": settings} if settings else {}
    (folder / "config.json").write_text(json.dumps(config | declared))


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("kernels", [None, *NAMES])
def test_the_weights_are_decoded_exactly_from_any_place(tmp_path, monkeypatch, form, kernels):
    monkeypatch.setattr(decoded_files, "_NUMBERS_IN_A_PIECE", 700)
    use(kernels, monkeypatch)
    expected, found = saved(tmp_path, form).state_dict(), snugfit.load(tmp_path).state_dict()
    assert_same(found, expected)
    for name in filter(lambda name: "proj" in name and "bias" not in name, expected):
        assert found[name][1:].bfloat16().equal(expected[name][1:].bfloat16())
        assert found[name][-1, ..., 3:9].equal(expected[name][-1, ..., 3:9])


@pytest.mark.parametrize("form", ["FP8 by blocks", "GPTQ", "AWQ", "NF4", "MXFP4"])
def test_an_adapter_trains_as_on_the_decoded_model(tmp_path, monkeypatch, form):
    monkeypatch.setattr(paging, "LARGEST_WHOLE_BYTES", 4096)
    monkeypatch.setattr(paging, "BLOCK_BYTES", 3000)

    def adapted(model):
        torch.manual_seed(0)
        config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return get_peft_model(model, config).train()

    reference, model = adapted(saved(tmp_path, form)), adapted(snugfit.load(tmp_path))
    batches = [dict.fromkeys(("input_ids", "labels"), torch.randint(257, (1, 9)))] * 2
    plan = assert_like_eager(model, batches, None, exact=False, budget="min", reference=reference)
    assert min(value.density for value in plan.graph.values) < 0.3


def test_a_fingerprint_follows_the_scales(tmp_path):
    saved(tmp_path, "GPTQ")
    layers = [snugfit.load(tmp_path).model.layers[0].self_attn]
    tensors = load_file(path := tmp_path / "model.safetensors")
    before = [fingerprint(layer.weight) for layer in (layers[0].q_proj, layers[0].k_proj)]
    tensors = {n: t * 2 if n.endswith("q_proj.scales") else t.clone() for n, t in tensors.items()}
    save_file(tensors, path, {"format": "pt"})
    layer = snugfit.load(tmp_path).model.layers[0].self_attn
    assert fingerprint(layer.q_proj.weight) != before[0]
    assert fingerprint(layer.k_proj.weight) == before[1]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (GPTQ | {"bits": 3}, r"gptq \(3 bits\)"),
        (GPTQ | {"quant_method": "awq", "version": "gemv"}, "awq .*gemv"),
        (NF4 | {"load_in_4bit": False}, r"bitsandbytes \(8 bits\)"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, "pack-quantized"),
        ({"quant_method": "hqq"}, "hqq, which"),
    ],
)
def test_another_quantization_is_refused_by_name_with_no_weights_there(tmp_path, settings, named):
    tiny_decoder().config.save_pretrained(tmp_path)
    configure(tmp_path, settings)
    with pytest.raises(snugfit.SnugfitError, match=named):
        snugfit.load(tmp_path)


@pytest.mark.parametrize("form", FORMATS)
def test_a_part_that_is_missing_or_misshapen_is_named(tmp_path, form):
    saved(tmp_path, form)
    path = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    own = [name for name in tensors if "0.self_attn.q_proj" in name or "0.mlp.experts.down" in name]
    parts = [n for n in own if n.endswith(("_inv", "scales", "qzeros", "absmax", "g_idx", "map"))]
    for name in parts or [n for n in own if n.endswith("weight_scale")]:
        save_file(tensors | {name: tensors[name].flatten().repeat(7)[1:]}, path, {"format": "pt"})
        with pytest.raises(snugfit.SnugfitError, match=r"quantized weight model\.layers\.0"):
            snugfit.load(tmp_path)


@pytest.mark.parametrize("form", ["GPTQ", "MXFP4", "FP8 by blocks"])
def test_a_model_with_no_weights_here_has_about_their_size(tmp_path, form):
    def size():
        model = open_reference(resolve(str(tmp_path)), fetch=False)
        return sum(stored_nbytes(w) for n, w in model.named_parameters() if n.endswith("_proj"))

    saved(tmp_path, form)
    real_bytes = size()
    (tmp_path / "model.safetensors").unlink()
    assert size() == pytest.approx(real_bytes, rel=0.25)
