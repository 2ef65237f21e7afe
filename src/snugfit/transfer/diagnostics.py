"""Finds training problems in the layers' recent statistics, and describes them in plain words."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass

from snugfit.names import listed_layers
from snugfit.transfer.statistics import LayerStatistics, Sample

SAMPLES_USED = 20

# A problem must last this long: one odd batch is normal, and so is LoRA's half-idle first step.
_PERSISTENT_SAMPLES = 3
_VANISHED_SHARE = 1e-6
_HUGE_GRADIENT, _LARGE_GRADIENT, _SUDDEN_GROWTH = 1e3, 1.0, 100
_DEAD_SHARE = 0.99


@dataclass(frozen=True)
class Finding:
    """`kind` is not-finite, exploding, vanishing, dead or stuck."""

    kind: str
    layers: tuple[str, ...]
    step: int
    text: str

    def __str__(self) -> str:
        return self.text


def faulty_output(layer: str, step: int) -> Finding:
    name = listed_layers([layer])
    text = f"At step {step}, the first layer to give a NaN or an infinity is {name}."
    return Finding("not-finite", (layer,), step, text)


def examine(
    samples: Sequence[Sample],
    step: int,
    unmoved: Set[str],
    omitted: Set[str],
    is_known: Callable[[str, str], bool],
) -> list[Finding]:
    """Find problems in the samples up to `step`, except where `is_known(kind, layer)`.

    The `unmoved` layers have never changed, though the learning rate has stopped rising. The
    `omitted` layers are not in the optimizer.
    """
    found = []
    for kind, names, words in _symptoms(samples, unmoved, omitted):
        if fresh := [name for name in names if not is_known(kind, name)]:
            text = f"At step {step}, {words.format(listed_layers(fresh))}"
            found.append(Finding(kind, tuple(fresh), step, text))
    return found


def _symptoms(
    samples: Sequence[Sample], unmoved: Set[str], omitted: Set[str]
) -> Iterator[tuple[str, list[str], str]]:
    now = samples[-1]
    gradients = {name: found.avg_gradient_magnitude for name, found in now.items()}
    if faulty := [name for name in now if not math.isfinite(gradients[name])]:
        # Gradients flow backwards, so the last such layer is where it began.
        advice = "Look for a root, logarithm or division at 0."
        yield "not-finite", faulty[-1:], "the gradient stops being finite at {}. " + advice
        return
    exploding = [name for name in now if _explodes([s[name] for s in samples])]
    most = max((gradients[name] for name in exploding), default=0)
    words = f"the gradient of {{}} is exploding, to {most:.1e} a weight. Lower the rate, or clip."
    yield "exploding", exploding, words
    if len(samples) < _PERSISTENT_SAMPLES:
        return

    def persistent(holds: Callable[[LayerStatistics], bool]) -> list[str]:
        return [name for name in now if all(holds(sample[name]) for sample in recent)]

    recent = samples[-_PERSISTENT_SAMPLES:]
    dead = persistent(_is_dead)
    words = "the output of {} is dead: nearly all of it is 0. Lower the rate, or check "
    yield "dead", dead, words + "the initial weights and the inputs."
    faint = set.intersection(*map(_faint, recent))
    vanishing = [name for name in now if name in faint]
    words = "the gradient of {} has vanished, to under a millionth of the strongest layer's. Add "
    yield "vanishing", vanishing, words + "skip connections or norms above it, or freeze it."
    trained = persistent(lambda found: not found.is_frozen)
    words = "{} can be trained, but is not in the optimizer. Add it, or freeze it."
    yield "stuck", [name for name in trained if name in omitted], words
    idle = persistent(lambda found: not found.is_frozen and not found.avg_gradient_magnitude)
    starved = [name for name in idle if name not in omitted]
    unused = [name for name in starved if now[name].activation_variance is None]
    words = "no gradient reaches {}. The activations above are dead, as a ReLU is when all its "
    cut_off = [name for name in starved if name not in (*unused, *dead)]
    yield "dead", cut_off, words + "inputs are negative, or else the loss does not use its output."
    yield "stuck", unused, "{} can be trained, but is never run. Freeze it, or use it."
    words = "{} can be trained, but never moves. Check that its rate is above 0, "
    stuck = [name for name in trained if name in unmoved and name not in (*idle, *vanishing)]
    yield "stuck", stuck, words + "and large enough to change a weight of its type."


def _explodes(series: list[LayerStatistics]) -> bool:
    *earlier, now = (found.avg_gradient_magnitude for found in series)
    usual = [size for size in earlier if 0 < size < math.inf]
    has_jumped = bool(usual) and now > _SUDDEN_GROWTH * statistics.median(usual)
    return now > _HUGE_GRADIENT or (now > _LARGE_GRADIENT and has_jumped)


def _faint(sample: Sample) -> set[str]:
    """Find vanished gradients. Sums count too, since most of an embedding gets no gradient."""
    means = {name: found.avg_gradient_magnitude for name, found in sample.items()}
    sums = {name: means[name] * found.trainable_count for name, found in sample.items()}
    least_mean, least_sum = (_VANISHED_SHARE * max(sizes.values()) for sizes in (means, sums))
    return {name for name in sample if 0 < means[name] < least_mean and sums[name] < least_sum}


def _is_dead(found: LayerStatistics) -> bool:
    if found.activation_variance is None or found.is_frozen:
        return False
    return (found.zero_fraction or 0) >= _DEAD_SHARE
