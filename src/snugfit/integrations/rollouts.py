"""Has TRL's trainers for rewards sample their answers by snugfit's batched generator."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from snugfit.errors import UsageError
from snugfit.models.generation.batched import BatchedDecoder
from snugfit.models.generation.sampling import Decoder, DecoderSize, Request, Sampling, generate
from snugfit.models.stop_tokens import token_ids
from snugfit.sizes import round_up
from snugfit.tasks.generation import decoder_for
from snugfit.tracing.model_call import evaluating

METHOD = "_generate_single_turn"
"""The trainer's method that turns the prompts' ids into their answers'."""

# A longer prompt than any before needs new plans, so there is room for one.
_PROMPT_MULTIPLE = 128
_UNSUPPORTED = {
    "min_p": None,
    "repetition_penalty": 1.0,
    "generation_kwargs": None,
    "use_vllm": False,
}


def require_supported(trainer: Any) -> None:
    if not hasattr(trainer, METHOD):
        raise UsageError(
            f"batch_generation is for TRL's GRPOTrainer, and not for a {type(trainer).__name__}. "
            "Leave it out."
        )
    for name, usual in _UNSUPPORTED.items():
        if (getattr(trainer.args, name, usual) or usual) != usual:
            raise UsageError(f"batch_generation cannot follow {name}. Leave one of them out.")


class Rollouts:
    """One decoder serves all of a run's steps. Its cache is paged, so training has the memory."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._size = trainer, DecoderSize(0, 0, 0)
        self._decoder: Decoder | None = None

    def __call__(
        self, prompts: Sequence[Sequence[int]], options: Mapping[str, Any]
    ) -> list[list[int]]:
        trainer, settings = self._trainer, self._trainer.generation_config
        model, most = trainer.accelerator.unwrap_model(trainer.model), settings.max_new_tokens
        precision = {"bf16": "bfloat16", "fp16": "float16"}.get(trainer.accelerator.mixed_precision)
        with evaluating(model):
            if self._decoder is None or max(map(len, prompts)) > self._size.width:
                width = round_up(max(map(len, prompts)), _PROMPT_MULTIPLE)
                self._decoder, self._size = (
                    None,
                    DecoderSize(len(prompts), width, width + most, True),
                )
                limits = {name: options[name] for name in ("budget", "host_budget", "scratch")}
                tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
                self._decoder = decoder_for(
                    model, tokenizer, self._size, precision or "float32", **limits
                )
            if isinstance(self._decoder, BatchedDecoder):
                self._decoder.forget()
            sampling = Sampling(settings.temperature, settings.top_k or None, settings.top_p or 1.0)
            requests, stops = (
                (Request(ids, most) for ids in prompts),
                token_ids(settings.eos_token_id),
            )
            seed = int(torch.randint(2**62, ()))
            return [
                *map(
                    list, generate(self._decoder, requests, stops, sampling, seed, keeps_stop=True)
                )
            ]
