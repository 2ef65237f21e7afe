"""Operations: PyTorch's own, by name, and the few that snugfit adds."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from snugfit.graph.values import View

# snugfit's own operations, with their arguments and results.
EMPTY = "snugfit.empty"  # () -> uninitialised memory
FILL = "snugfit.fill"  # (number) -> a tensor full of it
COPY = "snugfit.copy"  # (tensor) -> the same numbers, in the result's type and layout
DECODE = "snugfit.decode"  # (stored weight) -> the whole of it, in the result's type
READ = "snugfit.read"  # (a stretch of a stored weight) -> it, in the result's type
READ_ROWS = "snugfit.read_rows"  # (stored table, indices) -> those rows
STREAMED = "snugfit.streamed"  # (bias, a, stored b, transposed) -> a @ b + bias, block, float32 sum
SPILL = "snugfit.spill"  # (offset, bytes): writes them to the scratch file
RELOAD = "snugfit.reload"  # (offset) -> the bytes that were spilled there
AWAIT = "snugfit.await"  # (tensor): waits for the side stream to have copied it
CHECK = "snugfit.check"  # (loss) -> a token; raises unless the loss is finite
RESULT = "snugfit.result"  # (index, tensor): hands a copy to the caller
OBSERVE = "snugfit.observe"  # (observer, a layer's output): shows it to a monitor
CACHE = "snugfit.cache"  # (cache, bytes): keeps a frozen prefix's output, or else fills it in
CLIP_FACTOR = "snugfit.clip_factor"  # (the gradients' norms, token) -> what to scale them by
UPDATE = "snugfit.update"  # (index, weight, state, gradient, token, clip factor or None)
ACCUMULATE = "snugfit.accumulate"  # (index, total, gradient, token): adds to `.grad`
SEND = "snugfit.send"  # (the same): to its owner among the workers, whose `total` gets their sum
OPAQUE_FORWARD = "snugfit.opaque_forward"  # (part, inputs, what it holds) -> a token, outputs
OPAQUE_BACKWARD = "snugfit.opaque_backward"  # (part, gradients, what it holds, token) -> gradients
ASSUME = "snugfit.assume"  # (assumption, tensor): stops the step unless it is as the trace found
HOOK = "snugfit.hook"  # (hooks, gradient, weight) -> what the weight's hooks make of its gradient
LOOP = "snugfit.loop"  # (*tensors), run tile by tile; see `graph.loops`
LABEL_WEIGHT = "snugfit.label_weight"  # (labels, class weights, ignored) -> a mean's divisor
ADD_PRODUCT = "snugfit.add_product"  # (total, a, b): total += a @ b
PRODUCT_SUM = "snugfit.product_sum"  # (c, a, b, number) -> c + number * a @ b
DRAW_BITS = "snugfit.draw_bits"  # (probability, columns) -> a dropout mask, eight to a byte
ATTENTION = "snugfit.attention"  # (q, k, v, mask, those bits, probability, causal, scale) -> result
ATTENTION_BACKWARD = "snugfit.attention_backward"  # (gradient, the same) -> those of q, k and v
ADD_ROWS = "snugfit.add_rows"  # (total, rows, indices, padding): adds an embedding's gradient

OPAQUE = frozenset({OPAQUE_FORWARD, OPAQUE_BACKWARD, HOOK})
"""The operations that run the user's own code, on the model's own tensors."""
BARRIERS = frozenset({OPAQUE_FORWARD, ASSUME})
"""What follows one of these in the graph may be valid only once it has run."""
CONSUMERS = frozenset({UPDATE, ACCUMULATE, SEND})
"""The operations that end a gradient's life. The planner decides when they run."""

COPIES = frozenset({READ, SPILL, RELOAD})
"""Those that a GPU can run on its side stream."""

STORED_ARGUMENTS = {
    DECODE: (0,),
    READ: (0,),
    READ_ROWS: (0,),
    STREAMED: (2,),
    UPDATE: (1, 2),
    ACCUMULATE: (1,),
    SEND: (1,),
}
"""The positions of the arguments that may be in a file, or packed. Loops may pass theirs on."""
REACHING_FILES = frozenset({*STORED_ARGUMENTS, LOOP})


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
    """One call. Arguments are views, constants and tuples of them.

    `outputs` lie on new values. `overwrites` pairs each value changed in place with the value
    that it becomes. `source` is the module that made the call.

    A `random` operation draws from the global generator, and one with an `effect` matters beyond
    its results. Both kinds always run, in the graph's order. `skipped_on_repeat` lists arguments
    to pass as None when the operation is recomputed, so that it changes no buffer twice.
    `body` is a loop's `graph.loops.Loop`.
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
        """Equal for operations that cost the same: all but which values they touch."""
        if self.name in (*CONSUMERS, RESULT, OBSERVE, CACHE):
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
