"""A tiny random instance of an architecture in transformers, and batches for it.

A default configuration is shrunk by the names of its settings. `OWN` has what that cannot guess.
"""

import functools
import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

KINDS = {
    "causal": (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM),
    "masked": (modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, transformers.AutoModelForMaskedLM),
    "seq2seq": (
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        transformers.AutoModelForSeq2SeqLM,
    ),
    "image": (
        modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
        transformers.AutoModelForImageClassification,
    ),
}
WORDS, LENGTH, MOST_PARAMETERS = 300, 16, 30_000_000

_SIZES = {
    64: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim "
    "attention_hidden_size lru_width pooler_hidden_size input_embedding_size output_embedding_size "
    "hidden_size_global audio_hidden_size",
    96: "intermediate_size ffn_dim d_ff n_inner d_inner encoder_ffn_dim decoder_ffn_dim dff "
    "hidden_dim ffn_hidden_size dim_ff intermediate_size_mlp dense_intermediate_size mlp_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank o_lora_rank",
    16: "head_dim d_kv d_head dim_head kv_channels kv_lora_rank v_head_dim global_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim qk_head_dim "
    "hidden_size_per_layer_input swa_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_chunk_size chunk_size mamba_d_state "
    "state_size ssm_state_size index_topk num_filters",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads attention_heads "
    "decoder_attention_heads num_key_value_heads num_encoder_attention_heads index_n_heads "
    "num_decoder_attention_heads linear_num_key_heads linear_num_value_heads linear_num_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts num_kv_heads",
    2: "num_experts_per_tok num_experts_per_token zero_expert_num moe_k moe_topk top_k_experts",
    1: "n_group num_expert_group topk_group n_groups first_k_dense_replace",
    WORDS: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input "
    "entity_vocab_size encoder_hash_byte_group_vocab shape_vocab_size",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
DEPTHS = (
    *("num_hidden_layers", "num_layers", "n_layer", "n_layers", "encoder_layers", "depth"),
    *("decoder_layers", "num_decoder_layers", "num_encoder_layers"),
)
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_HYBRID = {"num_hidden_layers": 3, "attention_hidden_size": 128, "attention_head_dim": 32}
_HYBRID["layers_block_type"] = ["hybrid", "linear_attention", "hybrid"]
OWN = {
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_head": 16},
    "blt": {"use_cache": False},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8}},
    "dory": {
        **{"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2},
        **{"num_hidden_layers": 6, "layer_types": ["sliding_attention", "mlp"] * 3},
    },
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.5, "hidden_dim": 320},
    "dots3_note_vision": {"adapter_in_dim": 64},
    "encoder-decoder": {"pad_token_id": 1},
    "esm": {"vocab_size": 33, "pad_token_id": 1, "mask_token_id": 2},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 96},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "mamba_n_heads": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        **{"num_hidden_layers": 3, "layer_types": None, "kv_source_layers": None},
        **{"index_layers": [], "index_num_heads": 1, "mlp_only_layers": [0]},
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 48},
    "perceiver": {"d_latents": 64, "num_latents": 8, "num_self_attends_per_block": 2}
    | {"max_position_embeddings": LENGTH},
    "qwen4_exp_text": {
        **{"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16},
        **{"indexer_budget": 8, "indexer_compress_ratio": 2},
    },
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {
        **{"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [4, 4], "num_buckets": 2},
        **{"local_attn_chunk_length": 4, "lsh_attn_chunk_length": 4},
    },
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2, "mode": "train"},
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID,
    "zamba2": _HYBRID | {"hybrid_layer_ids": [0, 2], "mamba_headdim": 16},
}
# Defaults of None, with which these models cannot be built.
UNSET = {"head_dim": 16, "num_experts_per_tok": 2, "num_key_value_heads": 4}


def architectures():
    return [(kind, name) for kind, (names, _) in KINDS.items() for name in names]


def _shrunk(config, narrow):
    """The settings that differ from the default's."""
    given, changes = config.to_dict(), {}
    depth = next((given[name] for name in DEPTHS if isinstance(given.get(name), int)), None)
    by_layer = {k: v for k, v in given.items() if isinstance(v, list) and len(v) == depth}
    # One layer of each kind, and two at least.
    kinds = [repr([values[n] for values in by_layer.values()]) for n in range(depth or 0)]
    kept = sorted({0, 1, *map(kinds.index, kinds)})[: 4 if len(set(kinds)) <= 4 else 2]
    for name, value in given.items():
        if name == "per_layer_config":
            changes[name] = None
        elif value is None and name in UNSET and narrow:
            changes[name] = UNSET[name]
        elif isinstance(inner := vars(config).get(name), transformers.PreTrainedConfig):
            changes[name] = inner.to_dict() | _shrunk(inner, narrow)
        elif name in DEPTHS and isinstance(value, int):
            changes[name] = min(value, len(kept))
        elif name in by_layer and len(value) > len(kept):
            changes[name] = [value[n] for n in kept]
        elif name in ("depths", "num_blocks") and isinstance(value, list | tuple):
            changes[name] = [min(n, 2) for n in value]
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int | list):
            changes[name] = 1 if name.startswith("pad") else 2
        elif name in SIZES and isinstance(value, int) and (narrow or "vocab" in name):
            changes[name] = min(value, SIZES[name])
    if "qk_rope_head_dim" in changes and given.get("head_dim") == given["qk_rope_head_dim"]:
        changes["head_dim"] = changes["qk_rope_head_dim"]
    if "image_size" in given and isinstance(patch := given.get("patch_size"), int) and patch > 8:
        changes["image_size"] = 4 * patch
    return changes | OWN.get(config.model_type, {})


def _configs(kind, name):
    """The ways to shrink it, in the order in which they are tried."""
    make = transformers.CONFIG_MAPPING[name]
    default = make()
    extra = {"is_decoder": True} if kind == "causal" and hasattr(default, "is_decoder") else {}
    if kind == "seq2seq" and getattr(default, "decoder_start_token_id", None) is None:
        extra["decoder_start_token_id"] = 2
    for narrow in (True, False):
        yield lambda narrow=narrow: make(**_shrunk(default, narrow) | extra)
    yield lambda: default


def batches(kind, model, count=3):
    """Each has other values. Texts are padded to other lengths."""
    found = []
    for _ in range(count):
        if kind == "image" and model.main_input_name != "input_ids":
            config = getattr(model.config, "vision_config", model.config)
            size = getattr(config, "image_size", None) or 64
            size = size if isinstance(size, list | tuple) else (size, size)
            # Normalised over two numbers, even eager's gradient is nothing like that in float64.
            rows = 8 if model.config.model_type == "levit" else 2
            images, labels = torch.randn(rows, 3, *size), torch.randint(2, (rows,))
            batch = {"pixel_values": images, "labels": labels}
            if model.config.model_type == "siglip2":
                batch["pixel_values"] = torch.randn(2, 4, 3 * config.patch_size**2)
                batch["spatial_shapes"] = torch.full((2, 2), 2)
                batch["pixel_attention_mask"] = torch.ones(2, 4, dtype=torch.long)
        else:
            words = min(WORDS, getattr(model.config.get_text_config(), "vocab_size", WORDS))
            ids = torch.randint(4, words, (2, LENGTH))
            mask = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [6 + len(found) * 3]])).long()
            labels = ids.masked_fill(mask == 0, -100)
            batch = {"input_ids": ids, "attention_mask": mask, "labels": labels}
            if kind == "image":
                batch["labels"] = torch.randint(2, (2,))
            if model.config.model_type == "git":
                batch["pixel_values"] = torch.randn(
                    2, 3, *[model.config.vision_config.image_size] * 2
                )
            if "attention_mask" not in inspect.signature(model.forward).parameters:
                del batch["attention_mask"]
        found.append(batch)
    return found


def _build(kind, name, config):
    classes, auto = KINDS[kind]
    if isinstance(classes[name], str):
        return auto.from_config(config, dtype=torch.float32).train()
    return getattr(transformers, classes[name][0])(config).train()


def miniature(kind, name):
    """A model that trains in eager PyTorch, and its batches. Raises the first way's error."""
    errors, build = [], functools.partial(_build, kind, name)
    for config in _configs(kind, name):
        try:
            with torch.device("meta"):
                count = build(config()).num_parameters()
            if count > MOST_PARAMETERS:
                raise ValueError(f"it still has {count:,} parameters")
            torch.manual_seed(0)
            model = build(config())
            given = batches(kind, model)
            model(**given[0]).loss.backward()
            if not all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None):
                raise ValueError("its gradients are not finite")
            torch.manual_seed(0)
            return build(config()), given
        except Exception as error:
            errors.append(error)
    raise errors[0]
