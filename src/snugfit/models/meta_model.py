"""Opens a model as training would, without downloading its weights, and makes a batch for it."""

from collections.abc import Sequence
from typing import Any

import torch

from snugfit.errors import UsageError
from snugfit.models import loading
from snugfit.models.model_files import Source, is_quantized, longest_input
from snugfit.models.model_reference import resolve


def open_to_inspect(source: Source, rank: int | None, targets: Sequence[str]) -> Any:
    """Open with the source's own adapter, or a new LoRA of `rank`, or else fully trainable.

    A quantized model is never trained in full, and stays frozen.
    """
    reference = resolve(source.name, source.revision)
    if reference.adapter and rank:
        raise UsageError(f"{source.name} has an adapter already. Leave out --lora.")
    model = loading.open_reference(reference, fetch=False, trainable=True).train()
    if reference.adapter:
        return model
    if rank:
        # This import is here because PEFT is slow to import, and most summaries do not need it.
        from snugfit.models.adapters import add_lora

        return add_lora(model, rank, rank, 0.0, targets, filled=False)
    if not is_quantized(reference.whole):
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
    return model


def sample_batch(model: Any, rows: int, length: int | None, usual_length: int) -> dict[str, Any]:
    config, name = model.config, model.main_input_name
    if name == "pixel_values":
        size = getattr(config, "image_size", 224)
        height, width = (size, size) if isinstance(size, int) else size
        channels = getattr(config, "num_channels", 3)
        return {name: torch.empty(rows, channels, height, width, device="meta")}
    if name != "input_ids":
        raise UsageError(
            f"The command makes batches of tokens or images, and this model takes {name}. "
            "Give snugfit.ModelSummary.from_module a batch of your own."
        )
    longest = longest_input(config)
    if length and longest and length > longest:
        raise UsageError(
            f"--max-length {length} is more than the model can take. Use at most {longest}."
        )
    shape = (rows, length or min(usual_length, longest or usual_length))
    names = ["input_ids", "decoder_input_ids"] if config.is_encoder_decoder else ["input_ids"]
    return dict.fromkeys(names, torch.empty(shape, dtype=torch.int64, device="meta"))
