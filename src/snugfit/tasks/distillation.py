"""`--teacher`: a language model learns another's predictions, beside the data's own tokens.

The teacher runs inside the student's step, so the planner pages its weights and tiles both heads
in one loop. The loss follows Hinton et al. (2015), at a temperature of 1.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

from snugfit.compiler.numerics import digest
from snugfit.data.batches import IGNORED, Batch
from snugfit.data.causal_examples import CausalExamples
from snugfit.device_and_budget import Say
from snugfit.errors import UsageError
from snugfit.models import end_to_end, loading, model_files
from snugfit.models.model_reference import resolve
from snugfit.options.training import TEACHER_SHARE
from snugfit.patching import attribute_replaced
from snugfit.tasks import end_to_end_check
from snugfit.tasks.base import JobStart, TaskData, TrainingRequest, Unpadded, in_precision
from snugfit.tasks.generation import EndToEnd, Generation
from snugfit.tracing.model_call import LossFunction
from snugfit.weights.fingerprints import fingerprint


@dataclass(frozen=True, eq=False)
class Distillation(Generation):
    """Its results are plain language models, and are evaluated on the data's own tokens."""

    teacher: Any = field(default=None, repr=False)
    share: float = TEACHER_SHARE

    holds_out, options = True, Generation.options | {"teacher", "teacher_share"}

    @classmethod
    def read(cls, request: TrainingRequest, say: Say) -> TaskData:
        data = super().read(request, say)
        _require_suitable_teacher(request, data)
        return data

    def started(self, data: TaskData, start: JobStart) -> TaskData:
        options = start.options
        assert options.teacher
        reference = resolve(options.teacher)
        teacher = loading.open_reference(
            reference, Generation.auto_class(), fetch=start.has_weights
        )
        loading.require_whole(teacher, reference)
        loading.require_known_ids(teacher, data.examples.highest_id(), options.teacher)
        weights = [fingerprint(p).digest for p in teacher.parameters() if start.has_weights]
        share = options.teacher_share or TEACHER_SHARE
        start.say(f"  The teacher is {options.teacher}, with {share:.0%} of the loss.")
        task = Distillation(teacher.to(start.runner.resources.device.place), share)
        return replace(data, task=task, teacher_digest=digest(weights))

    def unpadded(self, model: Any, data: TaskData, has_weights: bool) -> Unpadded | str | None:
        found = super().unpadded(model, data, has_weights)
        if not isinstance(found, EndToEnd):
            return found
        assert isinstance(data.examples, CausalExamples)
        text = data.examples.tokens[0][0] if has_weights else None
        if reason := end_to_end_check.obstacle(self.teacher, text):
            return f"for the teacher {reason}"
        attend = end_to_end.within_row(found.typical_length)
        return replace(found, own_loss=partial(_loss, self.teacher, self.share, attend))

    def loss_function(self, precision: str, smoothing: float | None = None) -> LossFunction:
        return in_precision(precision, partial(_loss, self.teacher, self.share, None))

    def eval_function(self, precision: str) -> LossFunction:
        return super().loss_function(precision)


def _require_suitable_teacher(request: TrainingRequest, data: TaskData) -> None:
    options, name = request.options, request.options.teacher
    assert name
    teacher = resolve(name)
    config = model_files.load_config(teacher.whole)
    model_files.require_causal(teacher.whole, config)
    longest = int(data.examples.lengths().max(initial=0))
    if longest > (limit := model_files.longest_input(config) or longest):
        raise UsageError(f"{name} takes {limit:,} tokens at most. Add --max-length {limit}.")
    if options.data is None:
        return
    own = model_files.load_tokenizer(request.reference.tokenizer).get_vocab()
    other = model_files.load_tokenizer(teacher.tokenizer).get_vocab()
    if unlike := [(number, token) for token, number in own.items() if other.get(token) != number]:
        number, token = min(unlike)
        found = f"the id {other[token]}" if token in other else "no id"
        raise UsageError(
            f"The teacher {name} has another vocabulary than {options.model}: {token!r} has "
            f"{found} there, and {number} here. Choose a teacher with the same tokenizer."
        )


def _loss(
    teacher: Any, share: float, attend: end_to_end.Attend | None, model: Any, batch: Batch
) -> Any:
    inputs = {name: tensor for name, tensor in batch.items() if name != "labels"}
    width = min(network.get_output_embeddings().weight.shape[0] for network in (model, teacher))

    def logits_of(network: Any) -> Any:
        with _narrowed(network.get_output_embeddings(), width):
            if attend:
                output = end_to_end.call(network, inputs, attend)
            else:
                output = network(**inputs, use_cache=False)
        return output.logits.flatten(0, 1)[:, :width]

    with torch.no_grad():
        taught = logits_of(teacher)
    own = logits_of(model)
    labels = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED).flatten()
    taught, own = (logits.float().log_softmax(1) for logits in (taught, own))
    agreement = (share * taught.exp() * (own - taught)).sum(1, keepdim=True)
    # That is minus the divergence. Inside `nll_loss`, it lets the planner skip unlabelled rows.
    return F.nll_loss((1 - share) * own + agreement, labels)


def _narrowed(head: Any, width: int) -> AbstractContextManager[None]:
    """A head may have rows beyond its tokenizer's. Cutting its logits would stop tiling."""
    if type(head) is not torch.nn.Linear or head.out_features == width:
        return nullcontext()
    bias = None if head.bias is None else head.bias[:width]
    return attribute_replaced(
        head, "forward", partial(F.linear, weight=head.weight[:width], bias=bias)
    )
