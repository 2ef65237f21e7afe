"""Guards a trace on the Python side: follows module calls, and refuses what a graph would miss."""

import random
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from snugfit import private_torch
from snugfit.tracing.graph_breaks import GraphBreak, Stack

_READS_VALUES = {torch.Tensor.numpy: ".numpy()", torch.Tensor.__array__: "NumPy"}
# These would copy all that a fake tensor refers to, and PyTorch would free some of it twice.
_COPIES_OBJECT = (torch.Tensor.__deepcopy__, torch.Tensor.__reduce_ex__)
# A kernel that is given the address, as Triton's are, would run outside the graph.
_TAKES_ADDRESS = (torch.Tensor.data_ptr, torch.Tensor.__dlpack__)
_SETS_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
SETS_REQUIRES_GRAD = (
    torch.Tensor.requires_grad_,
    torch.Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
)
_READS_GRADIENT = torch.Tensor.grad.__get__  # type: ignore[union-attr]

USE_TENSORS = "Keep it in tensor operations (torch.where, masks), or move it outside the step"


def python_random_state(python: Any = None, numpy: Any = None) -> tuple[Any, ...]:
    """The states of Python's and NumPy's global generators, in a form that can be compared."""
    _, keys, *rest = numpy or np.random.get_state()
    return (python or random.getstate(), np.asarray(keys).tobytes(), *rest)


def _call_plainly(module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    return private_torch.call_with_hooks(module, *args, **kwargs)


def _refuse_reading(_tensor: torch.Tensor, how: str) -> Any:
    raise GraphBreak(f"{how} depends on a tensor's values", USE_TENSORS)


def refuse_count(kind: str) -> NoReturn:
    raise GraphBreak(f"a shape depends on a tensor's values ({kind})", USE_TENSORS)


class TraceGuard(TorchFunctionMode):
    """Raises `GraphBreak` where the code reads a tensor's values or uses random state unseen.

    The guard's owner may replace these attributes.

    Attributes:
        call: `call(module, args, kwargs)` calls each module.
        apply: Calls each of PyTorch's functions.
        read: `read(tensor, how)` gives a tensor's values.
        count: `count(tensor, kind)` gives the size that a tensor holds, for an operation's result.
        compute: `compute(view, values, is_forced)` gives a view's real tensor, if that is cheap.
        at_boundary: Is told of each entry to a module and exit from it.
        after_call: Is told of each module's result.
        accepts_draw: Says whether the code may draw from Python's generators now.
        eager_modules: The ids of the modules that `call` does not trace.
    """

    def __init__(self, model: torch.nn.Module, generators: Sequence[torch.Generator]) -> None:
        super().__init__()
        self._generators = list(dict.fromkeys(generators))
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._stack: list[torch.nn.Module] = []
        self._stacks: dict[int, Stack] = {}
        self._last_number = private_torch.latest_node_number()
        self._failure: tuple[BaseException | None, Stack] = (None, ())
        self._latest_backward: Stack = ()
        self._is_suspended = self._is_inside = False
        self._toggled: dict[torch.Tensor, tuple[bool, Stack]] = {}
        self.call: Callable[[torch.nn.Module, Any, Any], Any] = _call_plainly
        self.apply: Callable[[Any, Any, Any], Any] = lambda f, args, kwargs: f(*args, **kwargs)
        self.read: Callable[[torch.Tensor, str], Any] = _refuse_reading
        self.count: Callable[[torch.Tensor, str], Any] = lambda _, kind: refuse_count(kind)
        self.compute: Callable[..., torch.Tensor | None] = lambda *_: None
        self.at_boundary: Callable[[Stack], None] = lambda _: None
        self.after_call: Callable[[torch.nn.Module, Any], None] = lambda *_: None
        self.accepts_draw: Callable[[], bool] = lambda: False
        self.eager_modules: Collection[int] = ()
        self._python_random: tuple[Any, ...] = ()
        self._torch_random: list[bytes] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        """Guard the code inside, and then restore every global generator."""
        saved = random.getstate(), np.random.get_state(), [g.get_state() for g in self._generators]
        try:
            # Moving each generator on makes even a reseeding to the present state show.
            random.random()
            np.random.random()
            self._python_random = python_random_state()
            self._advance()
            with self, private_torch.calls_through(self._follow):
                self._is_inside = True
                yield
            self._cross_boundary()
        finally:
            self._is_inside = False
            for tensor, (requires_grad, _) in self._toggled.items():
                tensor.requires_grad_(requires_grad)
            random.setstate(saved[0])
            np.random.set_state(saved[1])
            for generator, state in zip(self._generators, saved[2], strict=True):
                generator.set_state(state)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Run the code inside on real tensors, and record nothing."""
        before, self._is_suspended = self._is_suspended, True
        try:
            with private_torch.without_dispatch_modes(), private_torch.without_function_modes():
                yield
        finally:
            self._is_suspended = before

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Guard a stretch of suspended code, from the random state that that code has reached."""
        before = self._python_random, self._torch_random
        self._python_random, self._torch_random = python_random_state(), self._torch_random_states()
        self._is_suspended = False
        try:
            with private_torch.with_function_modes(), private_torch.calls_through(self._follow):
                yield
        finally:
            self._is_suspended, (self._python_random, self._torch_random) = True, before

    def note_trained(self, weights: Iterable[torch.Tensor]) -> None:
        """Call before suspended code, which may freeze these for a while."""
        for weight in weights:
            self._toggled.setdefault(weight, (weight.requires_grad, self.stack()))

    @property
    def is_active(self) -> bool:
        return self._is_inside and not self._is_suspended

    def stack(self) -> Stack:
        """The modules that are running, or whose backward is."""
        number = private_torch.running_node_number()
        if number is not None and not self._stack:
            self._latest_backward = self._stacks.get(number, ())
            return self._latest_backward
        self._stacks.setdefault(private_torch.latest_node_number(), stack := tuple(self._stack))
        return stack

    def is_trained(self, real: torch.Tensor) -> bool:
        """Whether the tensor needs a gradient between steps. A step may freeze it for a while."""
        return self._toggled[real][0] if real in self._toggled else real.requires_grad

    def check_toggles(self) -> None:
        """Call once the forward pass has ended."""
        for tensor, (requires_grad, stack) in self._toggled.items():
            if tensor.requires_grad != requires_grad:
                error = GraphBreak("it freezes or unfreezes a weight", "Do that between steps")
                self._failure = error, stack
                raise error

    def follow_backward(self) -> None:
        """Note the module whose backward pass is running, so that a failure there can name it."""
        if private_torch.running_node_number() is not None:
            self.stack()

    def stack_at(self, error: BaseException) -> Stack:
        return self._failure[1] if self._failure[0] is error else self._latest_backward

    def source(self) -> str:
        return self.path_of(stack[-1]) if (stack := self.stack()) else ""

    def path_of(self, module: torch.nn.Module) -> str:
        return str(self._paths.get(id(module), type(module).__name__))

    def place(self, stack: Stack) -> str:
        if not stack:
            return "the loss function"
        return f"{self.path_of(stack[-1]) or 'the model'} ({type(stack[-1]).__name__})"

    def note_draw(self, generator: torch.Generator | None) -> None:
        """Advance the real generators for a fake operation, which draws nothing itself."""
        self._check_torch_random()
        if generator is not None:
            with private_torch.without_dispatch_modes(), private_torch.without_function_modes():
                known = generator.get_state().numpy().tobytes() in self._torch_random
            if not known:
                raise GraphBreak(
                    "it draws from a generator that is made during the step",
                    "Make the generator once, as an attribute of the model",
                )
        self._advance()

    def check_python_random(self) -> None:
        if (state := python_random_state()) != self._python_random and not self.accepts_draw():
            raise GraphBreak(
                "it draws random numbers from Python or NumPy, and a graph would repeat one draw",
                "Draw them with torch, or outside the step as part of the batch",
            )
        self._python_random = state

    def _advance(self) -> None:
        with private_torch.without_dispatch_modes():
            for generator in self._generators:
                torch.rand(1, generator=generator, device=generator.device)
        self._torch_random = self._torch_random_states()

    def _torch_random_states(self) -> list[bytes]:
        with private_torch.without_dispatch_modes(), private_torch.without_function_modes():
            return [generator.get_state().numpy().tobytes() for generator in self._generators]

    def _check_torch_random(self) -> None:
        if self._torch_random_states() != self._torch_random:
            raise GraphBreak("PyTorch's random state is set during the step", "Seed it outside")

    def _cross_boundary(self, may_draw: bool = True) -> None:
        if may_draw:
            self.check_python_random()
            self._check_torch_random()
        # A node that dispatches nothing in its forward pass, as a hook's does, has a module too.
        latest, stack = private_torch.latest_node_number(), tuple(self._stack)
        for number in range(self._last_number + 1, latest + 1):
            self._stacks.setdefault(number, stack)
        self._last_number = latest
        self.at_boundary(stack)

    def _follow(self, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        if self._is_suspended:
            return _call_plainly(module, args, kwargs)
        # Generators are slow to compare, and what PyTorch's own layers draw is seen as operations.
        may_draw = not private_torch.is_bare_layer(module)
        self._cross_boundary(may_draw)
        self._stack.append(module)
        try:
            result = self.call(module, args, kwargs)
            self._cross_boundary(may_draw)
            self.after_call(module, result)
        except BaseException as error:
            if self._failure[0] is not error:
                self._failure = (error, tuple(self._stack))
            raise
        finally:
            self._stack.pop()
        return result

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.follow_backward()
        if function is torch.Tensor.tolist:
            return self.read(args[0], "a list")
        if function in _READS_VALUES:
            raise GraphBreak(
                f"it reads a tensor's values with {_READS_VALUES[function]}", USE_TENSORS
            )
        if function in _TAKES_ADDRESS:
            raise GraphBreak("it takes a tensor's address", "Wrap the kernel in a custom operator")
        if function in _COPIES_OBJECT:
            raise GraphBreak("it copies a tensor with copy or pickle", "Use .clone()")
        if function in SETS_REQUIRES_GRAD and not private_torch.is_fake(args[0]):
            wanted = args[1] if args[1:] else (kwargs or {}).get("requires_grad", True)
            if wanted != args[0].requires_grad:
                self._toggled.setdefault(args[0], (not wanted, self.stack()))
        if function == _SETS_DATA:
            raise GraphBreak("it assigns to a tensor's .data", "Use .copy_() under torch.no_grad()")
        if function == _READS_GRADIENT and not private_torch.is_fake(args[0]):
            raise GraphBreak("it reads a parameter's .grad", "Use torch.autograd.grad")
        if function in (torch.Tensor.backward, torch.autograd.backward):
            raise GraphBreak("it calls backward() itself", "Return the loss instead")
        return self.apply(function, args, kwargs or {})
