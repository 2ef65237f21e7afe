"""The other ways to save memory or time, each set up as its own expert would.

A set-up is a list of tricks, joined by "+". All but "default" have a fused AdamW, and no key-value
cache.
"""

import ctypes.util
import warnings
from collections.abc import Callable
from typing import Any

TRICKS = {
    "default": "eager with the default AdamW",
    "eager": "eager",
    "tcmalloc": "tcmalloc",
    "trimmed": "a trimmed heap",
    "checkpointing": "checkpointing",
    "chunked": "chunked loss",
    "micro": "micro-batches",
    "backward": "optimizer in backward",
    "nhwc": "channels last",
    "compile": "torch.compile",
    "grouped": "grouped by length",
    "single": "one row at a time",
    "nf4": "bitsandbytes' 4 bits",
}
_MOST_MICRO_BATCHES = 4


def title(set_up: str) -> str:
    tricks = (trick.partition("=") for trick in set_up.split("+"))
    return ", ".join(TRICKS[name] + f" at {value}" * bool(value) for name, _, value in tricks)


def variables(set_up: str) -> dict[str, str]:
    """One allocator is tuned for speed, and keeps all memory. The other gives it back at once."""
    # The compiler's workers would count against the peer.
    found = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    if "tcmalloc" in set_up:
        library = ctypes.util.find_library("tcmalloc_minimal")
        if library is None:
            raise SystemExit("tcmalloc is missing. On Debian, install libtcmalloc-minimal4.")
        found |= {"LD_PRELOAD": library, "TCMALLOC_RELEASE_RATE": "0"}
    if "trimmed" in set_up:
        found["MALLOC_MMAP_THRESHOLD_"] = str(2**17)
    return found


def make_step(model: Any, set_up: str) -> Callable[[dict[str, Any]], Any]:
    import torch

    tricks = dict(trick.partition("=")[::2] for trick in set_up.split("+"))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if "default" not in tricks:
        model.config.use_cache = False
    if "checkpointing" in tricks:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            model.gradient_checkpointing_enable()
    if "compile" in tricks:
        _compile(model, float(tricks["compile"]))
    loss_of = _chunked_loss if "chunked" in tricks else lambda model, batch: model(**batch).loss

    def adamw(parameters: list[Any]) -> Any:
        return torch.optim.AdamW(parameters, lr=1e-5, fused="default" not in tricks or None)

    def update(optimizer: Any) -> None:
        optimizer.step()
        optimizer.zero_grad()

    is_last = True
    optimizer = None if "backward" in tricks else adamw(trained)
    for parameter in [] if optimizer else trained:
        parameter.register_post_accumulate_grad_hook(
            lambda _, own=adamw([parameter]): update(own) if is_last else None  # noqa: B008
        )

    def step(batch: dict[str, Any]) -> Any:
        nonlocal is_last
        count = min(len(batch["labels"]), _MOST_MICRO_BATCHES) if "micro" in tricks else 1
        total = 0
        for number in range(count):
            is_last = number == count - 1
            loss = loss_of(model, {k: t.chunk(count)[number] for k, t in batch.items()}) / count
            loss.backward()
            total += loss.detach()
        if optimizer:
            update(optimizer)
        return total

    return step


def _chunked_loss(model: Any, batch: dict[str, Any]) -> Any:
    import torch

    plain = model.get_base_model() if hasattr(model, "peft_config") else model
    states = plain.base_model(input_ids=batch["input_ids"]).last_hidden_state
    return torch.nn.functional.linear_cross_entropy(
        states[:, :-1].flatten(0, 1),
        plain.get_output_embeddings().weight,
        batch["labels"][:, 1:].flatten(),
        options=torch.nn.LinearCrossEntropyOptions(),
    )


def _compile(model: Any, memory_budget: float) -> None:
    """Block by block, and the loss: that compiles far sooner than the whole, and in less memory."""
    import torch
    import torch._functorch.config

    torch._functorch.config.activation_memory_budget = memory_budget  # noqa: SLF001
    torch.compiler.config.recompile_limit = 64
    plain = model.get_base_model() if hasattr(model, "peft_config") else model
    for module in plain.modules():
        if type(module).__name__.endswith(("Block", "DecoderLayer", "NeckLayer", "NetEmbeddings")):
            module.compile(dynamic=False)
    if plain.can_generate():
        plain.loss_function = torch.compile(plain.loss_function, dynamic=False)
