"""Tiny vision-language models with their processors, saved as transformers saves them."""

import json
from pathlib import Path

import torch
import transformers
from tiny_hub import byte_tokenizer

_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ 'MARK' if p.type == 'image' else p.text }}{% endfor %}{% endif %}"
    "</s>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_TOWER = _SIZES | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 4}
VIDEOS = {"fps": 3}
_SQUARE = {"height": 16, "width": 16}


def _without_videos(kind):
    """A processor of videos would need torchvision, so only its settings are saved."""

    class Processor(kind):
        def check_argument_for_proper_class(self, name, argument):
            return None

        def save_pretrained(self, folder):
            self.tokenizer.save_pretrained(folder)
            settings = self.to_dict() | {
                "video_processor": VIDEOS,
                "processor_class": kind.__name__,
            }
            Path(folder, "processor_config.json").write_text(json.dumps(settings))

    return Processor


def _tokenizer(mark, **special):
    tokenizer = byte_tokenizer(_TEMPLATE.replace("MARK", mark), pad="</s>")
    tokenizer.add_tokens(["<user>", "<assistant>"], special_tokens=True)
    tokenizer._set_model_specific_special_tokens(special)
    tokenizer.add_tokens([*special.values()], special_tokens=True)
    return tokenizer, {"chat_template": tokenizer.chat_template}


def _idefics3(text):
    tokenizer, options = _tokenizer("<image>")
    edges = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    images = transformers.Idefics3ImageProcessorPil(**edges)
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, **options)
    image_id = tokenizer.convert_tokens_to_ids("<image>")
    return processor, {
        "text_config": text,
        "vision_config": _TOWER,
        "image_token_id": image_id,
        "pad_token_id": 0,
    }


def _llava(text):
    tokenizer, options = _tokenizer("<image>", image_token="<image>")
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=_SQUARE)
    options |= {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = transformers.LlavaProcessor(images, tokenizer, patch_size=4, **options)
    own = {"image_token_id": tokenizer.image_token_id, "vision_feature_layer": -1}
    return processor, {"text_config": text, "vision_config": _TOWER, **own}


def _gemma3(text):
    tokenizer, options = _tokenizer(
        "<boi>", boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>"
    )
    images = transformers.Gemma3ImageProcessorPil(size=_SQUARE)
    processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=4, **options)
    own = {"image_token_index": tokenizer.image_token_id, "mm_tokens_per_image": 4}
    return processor, {"text_config": text, "vision_config": _TOWER, **own}


def _qwen3_vl(text):
    marks = {
        "vision_start_token": "<a>",
        "vision_end_token": "<z>",
        "image_token": "<i>",
        "video_token": "<v>",
    }
    tokenizer, options = _tokenizer("<a><i><z>", **marks)
    sizes = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}}
    images = transformers.Qwen2VLImageProcessorPil(**sizes)
    processor = _without_videos(transformers.Qwen3VLProcessor)(images, tokenizer, None, **options)
    tower = _SIZES | {"depth": 2, "num_heads": 2, "patch_size": 4, "out_hidden_size": 32}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    ids = {f"{name}_id": getattr(tokenizer, f"{name}_id") for name in marks}
    return processor, {
        "text_config": text | {"rope_parameters": rope},
        "vision_config": tower | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        **ids,
    }


def _qwen3_5(text):
    processor, settings = _qwen3_vl(text)
    del settings["vision_config"]["deepstack_visual_indexes"]
    text = settings["text_config"]
    text["rope_parameters"]["partial_rotary_factor"] = 1.0
    text["layer_types"] = ["linear_attention", "full_attention"]
    for side in ("key", "value"):
        text |= {f"linear_{side}_head_dim": 8, f"linear_num_{side}_heads": 2}
    return processor, settings


def _gemma4(text):
    marks = {"boi_token": "<a>", "eoi_token": "<z>", "image_token": "<i>", "audio_token": "<u>"}
    tokenizer, options = _tokenizer("<i>", **marks, boa_token="<b>", eoa_token="<e>")
    images = transformers.Gemma4ImageProcessorPil(
        patch_size=4, max_soft_tokens=70, pooling_kernel_size=2
    )
    sound = transformers.Gemma4AudioFeatureExtractor()
    processor = _without_videos(transformers.Gemma4Processor)(
        sound, images, tokenizer, None, **options
    )
    tower = _SIZES | {"num_hidden_layers": 1, "num_key_value_heads": 2, "head_dim": 16}
    tower |= {"patch_size": 4, "pooling_kernel_size": 2, "position_embedding_size": 64}
    text |= {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 8}
    ids = {f"{name}_id": getattr(tokenizer, f"{name}_id") for name in marks}
    return processor, {"text_config": text | {"global_head_dim": 16}, "vision_config": tower, **ids}


def save_vision_model(kind, **changes):
    torch.manual_seed(0)
    text = _SIZES | {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 16}
    text |= {
        "vocab_size": 320,
        "eos_token_id": 0,
        "pad_token_id": 0,
        "max_position_embeddings": 512,
    }
    processor, settings = globals()[f"_{kind}"](text | changes)
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    if kind == "gemma3":
        # It starts as zeros, through which no image would show.
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    model.save_pretrained("model")
    processor.save_pretrained("model")
    return model, processor
