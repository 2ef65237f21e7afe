"""What a configuration says of a mixture of experts."""

from typing import Any

_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_CHOSEN = ("num_experts_per_tok", "top_k_experts", "moe_top_k", "moe_k")


def sparsity(config: Any) -> float:
    """How many experts there are for each that a token goes through. It is 1 for a dense model."""
    text = config.get_text_config()
    count, chosen = (
        next((n for name in names if type(n := getattr(text, name, None)) is int and n > 0), None)
        for names in (_COUNTS, _CHOSEN)
    )
    return max(count / chosen, 1) if count and chosen else 1
