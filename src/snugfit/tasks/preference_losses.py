"""The losses on preferences, as TRL has them, from the log-probabilities of whole answers.

DPO is from Rafailov et al. (2023), ORPO from Hong et al. (2024), and KTO from Ethayarajh et al.
(2024).
"""

from typing import Any

import torch
from torch.nn import functional as F

from snugfit.data.batches import COUNTED, Batch
from snugfit.models import end_to_end
from snugfit.options.training import PreferenceLoss

_MODEL_INPUTS = ("input_ids", "position_ids", "starts", "shared", "bases")
# The odds of an answer that is certain would be infinite.
_HIGHEST_LOG_PROBABILITY = -1e-7


def answer_sums(typical_length: int, model: Any, batch: Batch) -> torch.Tensor:
    """For each example, its three sums of log-probabilities, and then their numbers of tokens."""
    if "slots" in batch:
        inputs = {name: batch[name] for name in _MODEL_INPUTS}
        logits = end_to_end.call(model, inputs, end_to_end.within_row(typical_length)).logits
    else:
        logits = model(input_ids=batch["input_ids"].flatten(0, 1), use_cache=False).logits
    labels, roles = batch["labels"].flatten(), batch["roles"]
    scores = -F.cross_entropy(logits.float().flatten(0, 1), labels, reduction="none")
    terms = torch.cat([roles * scores.view(*roles.shape[:-1], 1), roles], -1)
    if "slots" not in batch:
        return terms.sum((1, 2))
    totals = terms.new_zeros((batch[COUNTED].shape[0], terms.shape[1]))
    return totals.index_add(0, batch["slots"][0], terms)


def losses_and_rewards(
    loss: PreferenceLoss, beta: float, sums: torch.Tensor, terms: Batch
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each example's loss, and the reward of each of its answers.

    In ORPO, the `weights` are one over the mean length of the batch's better answers, with their
    prompts. In KTO they are negative for an undesirable answer, and `offsets` is the divergence.
    """
    weights = terms["weights"]
    if loss == "orpo":
        means = (sums[:, :2] / sums[:, 3:5].clamp(min=1)).clamp(max=_HIGHEST_LOG_PROBABILITY)
        odds = means - (-means.expm1()).log()
        return -weights * sums[:, 2] - beta * F.logsigmoid(odds[:, 0] - odds[:, 1]), beta * means
    rewards = beta * (sums[:, :2] - terms["reference"])
    if loss == "dpo":
        return -F.logsigmoid(rewards[:, 0] - rewards[:, 1]), rewards
    gains = rewards[:, 0] - beta * terms["offsets"]
    return weights.abs() * (-weights.sign() * gains).sigmoid(), rewards


def mean_loss(
    loss: PreferenceLoss, beta: float, typical_length: int, model: Any, batch: Batch
) -> torch.Tensor:
    losses, _ = losses_and_rewards(loss, beta, answer_sums(typical_length, model, batch), batch)
    return (losses * batch[COUNTED]).sum() / batch[COUNTED].sum()
