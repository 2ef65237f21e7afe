"""A tiny causal model and a tokenizer with one token a byte, saved as transformers saves them."""

import json

import tokenizers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def byte_tokenizer(template=TEMPLATE, pad=None):
    vocabulary = {token: i for i, token in enumerate(["</s>", *sorted(ByteLevel.alphabet())])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.pre_tokenizer = ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", pad_token=pad, chat_template=template
    )


def tiny_decoder(kind="llama", **changes):
    torch.manual_seed(0)
    settings = {
        "vocab_size": 257,
        "hidden_size": 24,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 12,
        "max_position_embeddings": 128,
        "tie_word_embeddings": True,
    }
    config = transformers.AutoConfig.for_model(kind, **settings | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def save_model(folder, model=None, **options):
    (model or tiny_decoder().bfloat16()).save_pretrained(folder, **options)
    byte_tokenizer().save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def sums(count=13):
    return [
        {"question": f"{i} + {i}?" + " Well?" * (i % 4), "answer": f"It is {2 * i}{'!' * i}"}
        for i in range(count)
    ]
