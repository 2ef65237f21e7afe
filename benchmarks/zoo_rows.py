"""Every causal architecture in miniature, with its examples end to end, against eager PyTorch.

Where the command would lay examples end to end, the gradient is compared with that of the examples
one at a time. In all, generation's scores are compared with those of a whole forward pass.
"""

import copy
from contextlib import suppress

import torch
import zoo
from miniatures import miniature

import snugfit
from snugfit.data import token_rows
from snugfit.models import end_to_end
from snugfit.models.generation.batched import BatchedDecoder
from snugfit.models.generation.causal import CausalDecoder
from snugfit.models.generation.sampling import DecoderSize
from snugfit.tasks import end_to_end_check

_LENGTHS, _SHARED, _IDS = (30, 13, 41), 6, (3, 90)


def gradients(model):
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"the gradient of": {name: g for name, g in found.items() if g.any()}}


def check(model, texts):
    reference, count = copy.deepcopy(model), sum(_LENGTHS) - len(_LENGTHS) * (_SHARED + 1)
    for ids in (torch.tensor([text]) for text in texts):
        labels = ids.where(torch.arange(ids.shape[1]) > _SHARED, -100)
        loss = reference(input_ids=ids, labels=labels, use_cache=False).loss
        (loss * (labels >= 0).sum() / count).backward()
    step = snugfit.TrainStep(
        model, loss_fn=lambda m, batch: end_to_end.call(m, batch, end_to_end.within_row(30)).loss
    )
    examples = [(text, [int(n > _SHARED) for n in range(len(text))]) for text in texts]
    step(token_rows.batch_of(examples, shares_prefix=True))
    zoo.compare(gradients(model), gradients(reference))


def check_generation(model, texts, is_padded):
    """Returns how many texts it takes at once."""
    size, decoder = DecoderSize(len(texts), max(_LENGTHS), max(_LENGTHS) + 2), None
    with suppress(snugfit.CaptureError):
        decoder = None if is_padded else BatchedDecoder(model, size)
    decoder = decoder or CausalDecoder(model, size, texts[0])
    texts = texts[: decoder.rows]
    for row, text in enumerate(texts):
        decoder.start(row, text[:-1])
    decoder.scores(dict.fromkeys(range(len(texts)), ()))
    for row, found in decoder.scores({row: text[-1:] for row, text in enumerate(texts)}).items():
        wanted = model(input_ids=torch.tensor([texts[row]]), use_cache=False).logits[0, -1]
        if not (error := (found - wanted).std() / wanted.std()) < 1e-3:
            raise zoo.Wrong(f"generation's scores differ by {error:.1e}")
    return decoder.rows


def judge(name):
    try:
        model = miniature("causal", name)[0].eval()
    except Exception as error:
        return "unbuilt", repr(error)[:80]
    prefix = torch.randint(*_IDS, (_SHARED,)).tolist()
    texts = [prefix + torch.randint(*_IDS, (n - _SHARED,)).tolist() for n in _LENGTHS]
    try:
        reason = end_to_end_check.obstacle(model, texts[0])
        if not reason:
            check(model, texts)
        is_batched = check_generation(model, texts, bool(reason)) > 1
    except Exception as error:
        return "wrong" if isinstance(error, zoo.Wrong) else "failed", repr(error)[:300]
    layout = "padded" if reason else "end to end"
    return f"{layout}, {'batched' if is_batched else 'one prompt at a time'}", reason or ""


if __name__ == "__main__":
    zoo.judge_causal_models(judge, __doc__, processes=1)
