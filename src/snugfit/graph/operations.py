"""Operations, and the one table of what the planner knows about each.

To add an operation, give it an entry in the table at the end of this file, and a kernel.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cache
from typing import Any

from snugfit.graph.values import View


class Phase(Enum):
    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"


@dataclass(frozen=True, slots=True)
class TorchName:
    """A dtype, layout or memory format, by its name in the `torch` module."""

    name: str


@dataclass(frozen=True, slots=True)
class Handle:
    """One of the caller's objects that is not a tensor, such as a generator, by its slot."""

    slot: int


@dataclass(frozen=True, slots=True)
class Operation:
    """One call, whose arguments are views, constants and tuples of them.

    `outputs` are views of new values. `overwrites` pairs each value changed in place with the value
    that it becomes. `source` is the module that made the call.

    A `random` operation draws from the global generator, and one with an `effect` matters beyond
    its results. Both kinds always run, in the graph's order. `skipped_on_repeat` lists arguments to
    pass as None when the operation is recomputed, so that it changes no buffer twice. `body` is a
    loop's `graph.loops.Loop`.
    """

    name: str
    args: tuple[Any, ...] = ()
    outputs: tuple[View | None, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()
    overwrites: tuple[tuple[int, int], ...] = ()
    source: str = ""
    phase: Phase = Phase.FORWARD
    pointwise: bool = False
    random: bool = False
    effect: bool = False
    skipped_on_repeat: tuple[int, ...] = ()
    body: Any = field(default=None, repr=False)
    reads: tuple[int, ...] = field(init=False, repr=False, compare=False)
    writes: tuple[int, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        reads = dict.fromkeys([view.value for view in self.inputs()])
        made = [view.value for view in self.outputs if view is not None]
        object.__setattr__(self, "reads", tuple(reads))
        object.__setattr__(self, "writes", (*made, *(new for _, new in self.overwrites)))

    def inputs(self) -> list[View]:
        return views_in((self.args, self.kwargs) if self.kwargs else self.args)

    def views(self) -> list[View]:
        """The inputs, and then the outputs."""
        return self.inputs() + views_in(self.outputs)

    @property
    def facts(self) -> "Facts":
        return _facts_of(self.name)

    @property
    def output(self) -> View:
        """The first result, of an operation known to have one."""
        view = self.outputs[0]
        assert view is not None
        return view

    @property
    def kind(self) -> str:
        """The name without its namespace and overload: `mm` for `aten.mm.default`."""
        return self.name.split(".")[1]

    def with_inputs(self, change: Callable[[View], Any]) -> "Operation":
        args, kwargs = map_views((self.args, self.kwargs), change)
        return replace(self, args=args, kwargs=kwargs)

    def beside(
        self, name: str, args: tuple[Any, ...], *outputs: View, **fields: Any
    ) -> "Operation":
        """A new operation with the same source and phase."""
        return Operation(name, args, outputs, source=self.source, phase=self.phase, **fields)

    def repeated(self) -> "Operation":
        """The form in which the operation is recomputed."""
        if not self.skipped_on_repeat:
            return self
        args = tuple(None if i in self.skipped_on_repeat else a for i, a in enumerate(self.args))
        return replace(self, args=args, overwrites=(), skipped_on_repeat=())

    def signature(self) -> Hashable:
        """A key that is equal for operations that cost the same, whichever values they touch."""
        if self.facts.priced_by_size:
            return (self.name, *(view.nbytes for view in self.inputs()))
        tree = (self.args, self.kwargs, self.outputs)
        return (self.name, map_views(tree, lambda view: (view.dtype, view.shape, view.strides)))


def views_in(tree: Any) -> list[View]:
    found = []
    for item in tree:
        if type(item) is View:
            found.append(item)
        elif type(item) is tuple:
            found += views_in(item)
    return found


def map_views(tree: Any, change: Callable[[View], Any]) -> Any:
    if type(tree) is View:
        return change(tree)
    if type(tree) is tuple:
        return tuple([map_views(item, change) for item in tree])
    return tree


class InPlace(Enum):
    """The inputs that a kernel may write its result over.

    The kernel must read each element before it writes it, and never again. A test runs each one in
    ATen.
    """

    ANY_INPUT = auto()
    FIRST_INPUT = auto()


class FileAccess(Enum):
    """What an operation does with an argument that is in a file."""

    READ = auto()
    READ_ROWS = auto()  # Only the rows that its second argument lists.
    READ_AND_WRITE = auto()


class RowRule(Enum):
    """The rule in `planner.passes.row_wise_ops` that runs an operation on some rows alone."""

    ELEMENT_WISE = auto()
    SOFTMAX = auto()
    REDUCTION = auto()
    PRODUCT = auto()
    LOSS = auto()
    OBSERVER = auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class Facts:
    """What holds for every call of one operation. The defaults allow no optimization."""

    # The floating-point operations in its matrix products.
    flops: Callable[[Operation], int] | None = None
    # The random numbers that it draws for each element, if it is random.
    draws: int = 1
    # It runs no kernel.
    free: bool = False
    # It only fetches stored numbers, so it costs what decoding them does.
    fetches: bool = False
    # Its cost depends on nothing but its inputs' sizes.
    priced_by_size: bool = False
    # The positions of the arguments that may be in a file or quantized, and how it uses those.
    stored: tuple[int, ...] = ()
    file_access: FileAccess = FileAccess.READ
    # It ends a gradient's life, and the planner decides when it runs.
    consumer: bool = False
    # The operations after it in the graph may be valid only once it has run.
    barrier: bool = False
    # It runs the user's own code, on the model's own tensors.
    opaque: bool = False
    # The shape of its result depends on its operands' values, so made-up ones will not do.
    sized_by_values: bool = False
    # It is a copy that a GPU can run on its side stream.
    side_copy: bool = False
    # It never waits for the GPU, so graph replay can capture it. None means "if it is pointwise".
    replayable: bool | None = None
    in_place: InPlace | None = None
    # Pointwise operations need no rule.
    by_rows: RowRule | None = None
    # The position of `dim`, for a kernel that works in place or by rows only along the last one.
    dim_argument: int | None = None
    # A row of its result is zero if that row of its first argument is.
    keeps_zeros: bool = False


def _product_flops(op: Operation) -> int:
    return int(2 * op.args[-2].numel * op.args[-1].shape[-1])


def rows_of_an_expert(streamed: Operation) -> int:
    """The rows that each of a streamed product's weights meets, on average."""
    _, left, _, _, ends = streamed.args
    rows: int = left.shape[0]
    return rows if ends is None else -(-int(rows) // int(ends.numel))


def _attention_flops(op: Operation) -> int:
    if op.kind.endswith("backward"):
        return int(10 * op.args[1].numel * op.args[2].shape[-2])
    return int(4 * op.args[0].numel * op.args[1].shape[-2])


def _span_flops(op: Operation, per_element: int) -> int:
    """A query sees half of a typical example."""
    keys = op.args[-4].shape[2] if op.name != CACHED_ATTENTION else op.args[0].shape[2]
    return int(per_element * op.args[0].numel * min(int(keys), op.args[-1]) // 2)


def _convolution_flops(op: Operation) -> int:
    if op.kind.endswith("backward"):
        wanted = len(views_in(op.outputs[:2]))
        return int(2 * wanted * op.args[0].numel * math.prod(op.args[2].shape[1:]))
    return int(2 * op.output.numel * math.prod(op.args[1].shape[1:]))


FACTS: dict[str, Facts] = {}
"""The table, by operation name. An ATen name without an overload stands for all of them."""


def _own(kind: str, facts: Facts) -> str:
    """Enter one of snugfit's own operations, and return its name."""
    FACTS[f"snugfit.{kind}"] = facts
    return f"snugfit.{kind}"


def _aten(kinds: str, facts: Facts) -> None:
    """Enter some ATen operations, whose names are separated by spaces."""
    FACTS.update({f"aten.{kind}": facts for kind in kinds.split()})


_REPLAYABLE = Facts(replayable=True)
_CONSUMER = Facts(consumer=True, priced_by_size=True, file_access=FileAccess.READ_AND_WRITE)
_FETCH = Facts(fetches=True, stored=(0,), replayable=True)
_SOFTMAX = Facts(in_place=InPlace.ANY_INPUT, by_rows=RowRule.SOFTMAX, replayable=True)
_PRODUCT = Facts(flops=_product_flops, replayable=True)

# () -> uninitialised memory
EMPTY = _own("empty", Facts(free=True, replayable=True))
# (number) -> a tensor full of it
FILL = _own("fill", _REPLAYABLE)
# (tensor) -> the same numbers, in the result's type and layout
COPY = _own(
    "copy",
    Facts(
        in_place=InPlace.ANY_INPUT, by_rows=RowRule.ELEMENT_WISE, keeps_zeros=True, replayable=True
    ),
)
# (stored weight) -> all of it, in the result's type
DECODE = _own("decode", Facts(stored=(0,)))
# (a contiguous part of a stored weight) -> that part, in the result's type
READ = _own("read", replace(_FETCH, side_copy=True))
# (stored table, indices) -> those rows
READ_ROWS = _own("read_rows", replace(_FETCH, file_access=FileAccess.READ_ROWS))
# (bias, a, stored b, transposed, ends or None) -> a @ b + bias, a block of b, a float32 sum. With
# `ends`, b is a stack of experts' matrices, each for the rows of a up to its end.
STREAMED = _own(
    "streamed",
    Facts(
        flops=lambda op: 2 * rows_of_an_expert(op) * math.prod(op.args[2].decoded_shape),
        stored=(2,),
        replayable=True,
    ),
)
# (offset, bytes): writes the bytes to the scratch file
SPILL = _own("spill", Facts(side_copy=True, replayable=True))
# (offset) -> the bytes that were spilled there
RELOAD = _own("reload", Facts(side_copy=True, replayable=True))
# (tensor): waits until the side stream has copied the tensor
AWAIT = _own("await", Facts())
# (loss) -> a token; raises unless the loss is finite
CHECK = _own("check", Facts())
# (index, tensor): hands a copy to the caller
RESULT = _own("result", Facts(priced_by_size=True))
# (observer, a layer's output): shows the output to a monitor
OBSERVE = _own("observe", Facts(priced_by_size=True, by_rows=RowRule.OBSERVER))
# (cache, bytes): stores a frozen prefix's output, or fills it in from the cache
CACHE = _own("cache", Facts(priced_by_size=True))
# (the gradients' norms, token) -> the factor that clips the gradients
CLIP_FACTOR = _own("clip_factor", Facts())
# (index, weight, optimizer state, gradient, token, clip factor or None): updates the weight
UPDATE = _own("update", replace(_CONSUMER, stored=(1, 2)))
# (index, total, gradient, token): adds the gradient to `.grad`
ACCUMULATE = _own("accumulate", replace(_CONSUMER, stored=(1,)))
# (index, total, gradient, token): adds the gradient to `total` on the worker that owns it
SEND = _own("send", replace(_CONSUMER, stored=(1,)))
# Eager code runs in turns, between which come the inner calls that are planned. The first turn
# takes the module's inputs, and each other one a call's results. The last gives the outputs.
# (module, tensors, the tensors that the module holds, token, turn) -> a token, outputs
OPAQUE_FORWARD = _own("opaque_forward", Facts(opaque=True, barrier=True))
# (module, gradients, the tensors that the module holds, token, turn) -> a token, gradients
OPAQUE_BACKWARD = _own("opaque_backward", Facts(opaque=True))
# (module, call) -> the arguments that eager code gives an inner call
INNER_ARGUMENTS = _own("inner_arguments", Facts(opaque=True, barrier=True))
# (module, call) -> the gradients that eager code gives an inner call's results
INNER_GRADIENTS = _own("inner_gradients", Facts(opaque=True))
# (assumption, tensor): stops the step unless the tensor has the values that were traced
ASSUME = _own("assume", Facts(barrier=True))
# (assumption, tensor, size): stops the step unless the tensor holds the size that was counted
COUNT = _own("count", Facts())
# (tensor): hands a copy to the user's code, which is waiting for it
SHOW = _own("show", Facts(priced_by_size=True))
# (tensor) -> a copy, made only once the user's code has seen all that was shown before
LATE_COPY = _own("late_copy", Facts())
# (hooks, gradient, weight) -> the gradient after the weight's hooks
HOOK = _own("hook", Facts(opaque=True))
# (*tensors): runs a `graph.loops.Loop` tile by tile. Its body says which tensors may be stored.
LOOP = _own("loop", Facts())
# (labels, class weights, ignored label) -> the divisor of a mean loss
LABEL_WEIGHT = _own("label_weight", _REPLAYABLE)
# (total, a, b): total += a @ b
ADD_PRODUCT = _own("add_product", _PRODUCT)
# (c, a, b, number) -> c + number * a @ b
PRODUCT_SUM = _own(
    "product_sum",
    Facts(
        flops=lambda op: 2 * op.args[1].numel * op.args[2].shape[1],
        in_place=InPlace.FIRST_INPUT,
        replayable=True,
    ),
)
# (base or None, bias or None, a, b, a, b...) -> base + bias + the sum of each a @ b
PRODUCTS = _own(
    "products",
    Facts(
        flops=lambda op: 2 * op.output.numel * sum(b.shape[0] for b in op.args[3::2]),
        in_place=InPlace.FIRST_INPUT,
    ),
)
# (a `graph.vector_programs.VectorProgram`, *tensors) -> tensors
ELEMENTWISE = _own("elementwise", Facts(in_place=InPlace.ANY_INPUT))
# (logits, labels, ignored label, factors or None) -> each row's loss, the gradient or None
CROSS_ENTROPY = _own("cross_entropy", Facts())
# PyTorch's own attention on the CPU, which several kernels call or stand for.
CPU_ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu.default"
CPU_ATTENTION_BACKWARD = "aten._scaled_dot_product_flash_attention_for_cpu_backward.default"
# (q, k, v, spans, scale, typical length) -> the result, the logs of the softmax's divisors
SPAN_ATTENTION = _own("span_attention", Facts(flops=lambda op: _span_flops(op, 4)))
# (the result, its gradient, the logs, the arguments of `SPAN_ATTENTION`) -> those of q, k and v
SPAN_ATTENTION_BACKWARD = _own(
    "span_attention_backward",
    Facts(flops=lambda op: _span_flops(op, 10), in_place=InPlace.FIRST_INPUT),
)
# (q, k, v, cached k, cached v, spans, scale, typical length) -> as `SPAN_ATTENTION`. The spans
# count the cached keys first.
CACHED_ATTENTION = _own("cached_attention", Facts(flops=lambda op: _span_flops(op, 4)))
# (a mask) -> its spans, its bits
PACK_MASK = _own("pack_mask", Facts())
# (q, k, v, spans, the mask's bits, dropout's, probability, causal, scale) -> as `SPAN_ATTENTION`.
# Either mask may be None.
MASKED_ATTENTION = _own("masked_attention", Facts(flops=_attention_flops))
# (the result, its gradient, the logs, the arguments of `MASKED_ATTENTION`) -> those of q, k and v
MASKED_ATTENTION_BACKWARD = _own(
    "masked_attention_backward",
    Facts(
        flops=lambda op: 10 * op.args[0].numel * op.args[4].shape[2], in_place=InPlace.FIRST_INPUT
    ),
)
# (probability, columns) -> a dropout mask, eight elements to a byte
DRAW_BITS = _own("draw_bits", Facts(draws=8))
# (a probability, as a tensor) -> what dropout multiplies by
DRAW_NOISE = _own("draw_noise", Facts())
# (q, k, v, mask, dropout mask, probability, causal, scale) -> the result
ATTENTION = _own("attention", Facts(flops=_attention_flops))
# (gradient, the arguments of `ATTENTION`) -> the gradients of q, k and v
ATTENTION_BACKWARD = _own("attention_backward", Facts(flops=_attention_flops))
# (total, rows, indices, padding index): adds an embedding's gradient to `total`
ADD_ROWS = _own("add_rows", Facts())

_aten(
    "add sub rsub pow reciprocal abs clamp where addcmul sqrt rsqrt exp log sin cos erf relu "
    "leaky_relu gelu silu sigmoid tanh hardtanh hardswish leaky_relu_backward hardtanh_backward",
    Facts(in_place=InPlace.ANY_INPUT),
)
_aten(
    "mul div neg threshold_backward gelu_backward silu_backward sigmoid_backward tanh_backward",
    Facts(in_place=InPlace.ANY_INPUT, keeps_zeros=True),
)
_aten("copy mul_ div_", Facts(keeps_zeros=True))
_aten("_softmax _safe_softmax _log_softmax", replace(_SOFTMAX, dim_argument=1))
_aten("_softmax_backward_data _log_softmax_backward_data", replace(_SOFTMAX, dim_argument=2))
_aten("mm", replace(_PRODUCT, by_rows=RowRule.PRODUCT, keeps_zeros=True))
_aten("addmm", replace(_PRODUCT, by_rows=RowRule.PRODUCT))
_aten("bmm baddbmm", _PRODUCT)
_aten("_grouped_mm", Facts(flops=lambda op: 2 * op.args[0].numel * op.args[1].shape[-1]))
_aten("convolution convolution_backward", Facts(flops=_convolution_flops, replayable=True))
_aten(
    "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward "
    "_scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward",
    Facts(flops=_attention_flops, replayable=True),
)
_aten("sum", Facts(by_rows=RowRule.REDUCTION, keeps_zeros=True, replayable=True))
_aten("mean amax", Facts(by_rows=RowRule.REDUCTION, replayable=True))
_aten("logsumexp argmax", Facts(by_rows=RowRule.REDUCTION))
_aten("nll_loss_forward nll_loss_backward", Facts(by_rows=RowRule.LOSS, replayable=True))
_aten("native_layer_norm_backward", Facts(keeps_zeros=True, replayable=True))
_aten(
    "native_layer_norm native_group_norm native_group_norm_backward native_batch_norm "
    "native_batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward max_pool2d_with_indices "
    "max_pool2d_with_indices_backward avg_pool2d avg_pool2d_backward native_dropout "
    "native_dropout_backward slice_backward select_backward linalg_vector_norm cumsum cat "
    "constant_pad_nd arange copy_ zero_ tril triu sort topk embedding index_select gather scatter "
    "index_copy_ masked_fill.Scalar masked_fill_.Scalar",
    _REPLAYABLE,
)
_aten("nonzero _unique2 bincount repeat_interleave", Facts(sized_by_values=True))
# The overloads that fill with a tensor read its value on the CPU.
_aten("masked_fill masked_fill_", Facts(replayable=False))

OPAQUE = frozenset(name for name, facts in FACTS.items() if facts.opaque)
TURNS = frozenset({OPAQUE_FORWARD, OPAQUE_BACKWARD})
CONSUMERS = frozenset(name for name, facts in FACTS.items() if facts.consumer)
COPIES = frozenset(name for name, facts in FACTS.items() if facts.side_copy)
STORED_ARGUMENTS = {name: facts.stored for name, facts in FACTS.items() if facts.stored}
BARRIERS = frozenset(name for name, facts in FACTS.items() if facts.barrier)
REACHING_FILES = frozenset({*STORED_ARGUMENTS, LOOP})


@cache
def _facts_of(name: str) -> Facts:
    namespace, kind = name.split(".")[:2]
    # PyTorch has an attention kernel for each backend, and adds more.
    unlisted = Facts(flops=_attention_flops if "scaled_dot_product" in kind else None)
    facts = FACTS.get(name) or FACTS.get(f"aten.{kind}", unlisted)
    # Another library's operator may do anything, so a namesake in ATen only estimates its cost.
    return facts if namespace in ("aten", "snugfit") else Facts(flops=facts.flops)
