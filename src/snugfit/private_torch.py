"""Wraps every use of PyTorch's private interfaces. Each name here has a test of its own."""

import ctypes
import functools
import inspect
import logging
import re
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.utils.checkpoint
from numpy.typing import NDArray
from torch._dispatch.python import enable_python_dispatcher
from torch._prims_common import suggest_memory_format
from torch._subclasses import fake_tensor
from torch.utils import _python_dispatch

from snugfit.errors import StorageError

Operator = torch._ops.OpOverload
DispatchMode = _python_dispatch.TorchDispatchMode
FakeMode = fake_tensor.FakeTensorMode
FakeTensor = fake_tensor.FakeTensor
without_dispatch_modes = _python_dispatch._disable_current_modes
without_dispatch = torch._C._DisableTorchDispatch
without_function_modes = torch._C.DisableTorchFunction
no_torch_function: Any = torch._C._disabled_torch_function_impl

VALUE_DEPENDENT = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
"""What fake tensors raise when a number, or a shape, depends on their values."""

_META = torch.device("meta")
_BLANK = torch.empty(0, device=_META)
_T = TypeVar("_T", bound=torch.Tensor)


# Operators


@functools.cache
def operator_named(name: str) -> Operator:
    """Return the overload with a name such as `aten.mm.default`."""
    found: Operator = attrgetter(name)(torch.ops)
    return found


def direct_call(operator: Operator) -> Callable[..., Any]:
    """The operator without its Python wrapper, which saves a microsecond a call."""
    return operator._op


@functools.cache
def parameters_of(operator: Operator) -> list[tuple[str, bool]]:
    """Each parameter's name, and whether the schema says that it is written."""
    return [
        (arg.name, arg.alias_info is not None and arg.alias_info.is_write)
        for arg in operator._schema.arguments
    ]


@functools.cache
def out_variant(operator: Operator) -> tuple[Operator, tuple[str, ...]] | None:
    """The overload that computes straight into given tensors, and their keywords.

    Generated `out` overloads, which compute elsewhere and copy, do not count.
    """
    wanted = [(arg.name, str(arg.type)) for arg in operator._schema.arguments]
    packet = operator.overloadpacket
    for overload in packet.overloads():
        candidate = getattr(packet, overload)
        arguments = candidate._schema.arguments
        outs = tuple(arg.name for arg in arguments if arg.is_out)
        if (
            outs
            and len(outs) == len(operator._schema.returns)
            and [(arg.name, str(arg.type)) for arg in arguments if not arg.is_out] == wanted
            and torch._C._dispatch_has_kernel(candidate.name())
            and torch._C._dispatch_has_kernel_for_dispatch_key(candidate.name(), "CPU")
        ):
            return candidate, outs
    return None


def onednn_linear() -> Callable[..., torch.Tensor] | None:
    """oneDNN's `x @ weight.T + bias`, where this build has it."""
    mkldnn = torch.ops.mkldnn
    if not torch.backends.mkldnn.is_available() or not hasattr(mkldnn, "_linear_pointwise"):
        return None
    linear = mkldnn._linear_pointwise.default._op
    return lambda x, weight, bias=None: linear(x, weight, bias, "none", [], "")


def compiled_cuda_kernel(source: str, name: str) -> Callable[..., None]:
    """Compile a kernel for the current GPU, without looking for a CUDA toolkit's headers."""
    from unittest import mock

    from torch.utils import cpp_extension

    with mock.patch.object(cpp_extension, "include_paths", return_value=[]):
        kernel: Callable[..., None] = torch.cuda._compile_kernel(source, name)
    return kernel


def multiply_each(tensors: Sequence[torch.Tensor], factor: torch.Tensor | float) -> None:
    """Multiply the tensors in place, with a few kernels for them all."""
    torch._foreach_mul_(list(tensors), factor)


def softmax_backward_in_place(gradient: torch.Tensor, softmax: torch.Tensor) -> None:
    """The softmax must be along the last dimension."""
    torch._softmax_backward_data(gradient, softmax, -1, softmax.dtype, grad_input=gradient)


def memory_format_like(tensor: torch.Tensor) -> torch.memory_format:
    """Return contiguous or channels last, as a kernel that knows only those two would choose."""
    return suggest_memory_format(tensor)


def negated_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


def wrapper_tensor(cls: type[_T], like: torch.Tensor, place: torch.device) -> _T:
    """An instance of a tensor subclass with the layout and type of `like`, and no storage."""
    return torch.Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=place
    )


def blank_tensor(cls: type[_T]) -> _T:
    """An instance of a tensor subclass with no elements, made without its constructor or a mode."""
    with without_dispatch(), without_function_modes():
        return torch.Tensor._make_subclass(cls, _BLANK)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the indices and values uncoalesced, since coalescing would change the rounding."""
    return tensor._indices(), tensor._values()


# The random generator

_TWISTER_WORDS = 624
# `left` is one more than the words that remain, and `next` is the next word's position.
_TWISTER = np.dtype(
    [
        ("seed", "u8"),
        ("left", "i4"),
        ("seeded", "i4"),
        ("next", "u8"),
        ("words", "u8", _TWISTER_WORDS),
    ]
)


def twister_state() -> tuple[NDArray[np.uint32], int]:
    """The global generator's words, and how many of them it has used."""
    fields = np.frombuffer(torch.get_rng_state().numpy(), _TWISTER, 1)[0]
    return fields["words"].astype(np.uint32), _TWISTER_WORDS + 1 - int(fields["left"])


def set_twister_state(words: NDArray[np.uint32], used: int) -> None:
    state = torch.get_rng_state()
    fields = np.frombuffer(state.numpy(), _TWISTER, 1)
    fields["words"], fields["left"], fields["next"] = words, _TWISTER_WORDS + 1 - used, used
    torch.set_rng_state(state)


# Storages


def swap_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """Swap the memory of two storages of one size, under every tensor that uses either."""
    if hasattr(first, "_swap_data_ptr_"):
        first._swap_data_ptr_(second)
        return
    # PyTorch 2.11 has no call for this. These seven words of its `StorageImpl` are the pointer, its
    # owner, its deleter, the device, the size, some flags and the allocator.
    ours, theirs = ((ctypes.c_uint64 * 7).from_address(s._cdata + 16) for s in (first, second))
    for words, storage in ((ours, first), (theirs, second)):
        if (words[0], words[4]) != (storage.data_ptr(), storage.nbytes()):
            raise StorageError(f"PyTorch {torch.__version__} cannot page tensors. Install 2.13.")
    ours[:], theirs[:] = [*theirs], [*ours]


def has_other_users(tensor: torch.Tensor) -> bool:
    """Whether another tensor, or an array, lies on this one's storage."""
    # The storage's Python object counts too.
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)) > 2


# Fake tensors and symbolic sizes


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, fake_tensor.FakeTensor)


def knows_value(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a fake of a constant, as `torch.tensor(2.0)` makes."""
    return isinstance(tensor, FakeTensor) and tensor.constant is not None


def device_of_fake(fake: Any) -> torch.device:
    """Return a fake's device directly. PyTorch asks for it often, through every dispatch mode."""
    return _META if fake.fake_mode.in_kernel_invocation else fake.fake_device


class FakeLayout(NamedTuple):
    """A fake tensor's metadata, whose numbers may be symbolic."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    place: torch.device


def layout_of_fake(item: Any) -> FakeLayout | None:
    """Return None unless the layout describes the fake fully. Some fakes know their values."""
    if (
        type(item) is not fake_tensor.FakeTensor
        or item.constant is not None
        or item.layout is not torch.strided
        or item.is_conj()
        or item.is_neg()
    ):
        return None
    offset: Any = item.storage_offset()
    return FakeLayout(item.dtype, tuple(item.shape), item.stride(), offset, item.fake_device)


def new_fake(beside: Any, layout: FakeLayout, is_view: bool) -> torch.Tensor:
    """Make a fake in the mode of `beside`, and on its storage if `is_view`, with no dispatch."""
    mode, (dtype, shape, strides, offset, place) = beside.fake_mode, layout
    with without_dispatch(), mode.shape_env.suppress_guards() if mode.shape_env else nullcontext():
        meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        if is_view:
            meta.set_(beside.untyped_storage(), offset, shape, strides)
    return fake_tensor.FakeTensor(mode, meta, place)


def size_key(size: torch.SymInt) -> Hashable:
    """Return a key that is equal for sizes with the same formula, without adding a guard."""
    return (torch.SymInt, size.node._expr)


@contextmanager
def fake_tensors(symbolic: bool = False) -> Iterator[FakeMode]:
    """Inside, new tensors have shapes and no values."""
    with ExitStack() as stack:
        shapes = None
        if symbolic:
            from torch.fx.experimental.symbolic_shapes import ShapeEnv

            shapes = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
            # To name a line in its logs, PyTorch would import 400 modules in the middle of a run.
            shapes._get_user_frame = lambda: None  # type: ignore[method-assign]
            stack.enter_context(_arithmetic_remembered(shapes))
        # A fake's own `tolist` reads one number at a time, and no function mode sees the call.
        stack.callback(setattr, FakeTensor, "tolist", FakeTensor.tolist)
        FakeTensor.tolist = torch.Tensor.tolist  # type: ignore[method-assign]
        # A fallback would run the real kernel on zeros, outside any budget.
        yield stack.enter_context(FakeMode(shape_env=shapes, allow_fallback_kernels=False))


_SIZE_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "eq", "ne", "lt", "le", "gt", "ge")


@contextmanager
def _arithmetic_remembered(shapes: object) -> Iterator[None]:
    """Cache arithmetic on sizes. Every layer repeats it, and SymPy would take half of a trace."""
    from torch.fx.experimental.sym_node import SymNode

    def remembered(method: Callable[..., Any]) -> Callable[..., Any]:
        results: dict[object, Any] = {}

        def call(node: Any, *others: Any) -> Any:
            if node.shape_env is not shapes:
                return method(node, *others)
            key = tuple([(x._expr, x.pytype) if type(x) is SymNode else x for x in (node, *others)])
            if (result := results.get(key)) is None:
                result = results[key] = method(node, *others)
            return result

        return call

    plain = {name: vars(SymNode)[name] for name in (*_SIZE_ARITHMETIC, "wrap_int")}
    for name, method in plain.items():
        setattr(SymNode, name, remembered(method))
    try:
        yield
    finally:
        for name, method in plain.items():
            setattr(SymNode, name, method)


@contextmanager
def without_fake_logs() -> Iterator[None]:
    """Silence the traceback that PyTorch logs for an error that snugfit goes on to explain."""
    logger = logging.getLogger(FakeMode.__module__)
    disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = disabled


def symbolic_kernels() -> AbstractContextManager[None]:
    """Inside, fake kernels leave sizes symbolic.

    Around a whole trace, this would also decompose dropout and matmuls differently from eager mode.
    """
    return enable_python_dispatcher()


_LARGEST_VARYING_SIZE = 2**24


def symbolic_size(mode: FakeMode, name: str, traced: int) -> tuple[Any, str]:
    """A size that may vary from 2 upwards, and the symbol that formulas know it by."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    assert mode.shape_env is not None
    symbol = mode.shape_env.create_symbol(traced, ConstantSource(name), DimDynamic.DYNAMIC)
    size = mode.shape_env.create_symintnode(symbol, hint=traced)
    # Only a bound lets PyTorch see that `x[0:]` is all of `x`, as it does for a number.
    torch._check(size <= _LARGEST_VARYING_SIZE)
    return size, str(symbol)


_SYMPY_FUNCTIONS = {
    **{name: name.lower() for name in ("Add", "Mul", "Pow", "Max", "Min", "And", "Or", "Not")},
    **dict.fromkeys(["FloorDiv", "CleanDiv"], "floordiv"),
    **dict.fromkeys(["Mod", "PythonMod"], "mod"),
    "PowByNatural": "pow",
    "Equality": "eq",
    "Unequality": "ne",
    "StrictLessThan": "lt",
    "LessThan": "le",
    "StrictGreaterThan": "gt",
    "GreaterThan": "ge",
}


def _formula(expression: Any, names: Mapping[str, str]) -> Any:
    if expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        return names[str(expression)]
    kinds = [type(part).__name__ for part in (expression, *expression.args)]
    if kinds == ["CeilToInt", "IntTrueDiv"]:
        # Attention's fake kernels round up in this way, through a float.
        numerator, denominator = (_formula(part, names) for part in expression.args[0].args)
        return ("floordiv", ("add", numerator, denominator, -1), denominator)
    function = _SYMPY_FUNCTIONS.get(kinds[0])
    if function is None:
        raise ValueError(f"a size follows the formula {expression}, which is not in whole numbers")
    return (function, *(_formula(part, names) for part in expression.args))


def size_formula(size: torch.SymInt, names: Mapping[str, str]) -> Any:
    """A symbolic size's formula over the `names` of symbols."""
    return _formula(size.node.expr, names)


def size_guards(mode: FakeMode, names: Mapping[str, str]) -> list[Any]:
    """Return the guards that the traced code assumed. Sizes of 0 and 1 take other paths."""
    guards = mode.shape_env.guards if mode.shape_env else []
    return [*(("ge", n, 2) for n in names.values()), *(_formula(g.expr, names) for g in guards)]


# Autograd


def latest_node_number() -> int:
    """The number of the autograd node made most recently."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def running_node_number() -> int | None:
    """The number of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def gradients(
    loss: torch.Tensor, seed: torch.Tensor, inputs: Sequence[torch.Tensor]
) -> tuple[torch.Tensor | None, ...]:
    """`torch.autograd.grad`, but with function modes left on inside custom backward passes."""
    # On a GPU, the backward pass would otherwise run in another thread.
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.graph._engine_run_backward(
            (loss,), (seed,), False, False, tuple(inputs), True, accumulate_grad=False
        )


@contextmanager
def custom_functions_through(call: Callable[[Any, tuple[Any, ...], Any], Any]) -> Iterator[None]:
    """Inside, this thread's `function.apply(*args)` is `call(function, args, apply)`.

    `apply(function, *args)` is the usual way. Even a stored `function.apply` is diverted.
    """
    base: Any = torch.autograd.function._SingleLevelFunction
    before, thread = vars(base).get("apply"), threading.get_ident()

    def apply(function: Any, *args: Any) -> Any:
        return super(base, function).apply(*args)

    def diverted(function: Any, *args: Any) -> Any:
        if threading.get_ident() == thread:
            return call(function, args, apply)
        return (before.__func__ if before else apply)(function, *args)

    base.apply = classmethod(diverted)
    try:
        yield
    finally:
        setattr(base, "apply", before) if before else delattr(base, "apply")


def after_backward(call: Callable[[], None]) -> None:
    """From inside a backward pass, queue a call for when every `.grad` has been filled."""
    torch.autograd.Variable._execution_engine.queue_callback(call)


def version_of(tensor: torch.Tensor) -> int:
    """Return the counter that rises with each in-place change."""
    return 0 if tensor.is_inference() else int(tensor._version)


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def gradient_hooks(tensor: torch.Tensor) -> dict[int, Callable[..., Any]]:
    """Return the live table of hooks that autograd calls before it adds to `.grad`."""
    return {} if tensor._backward_hooks is None else tensor._backward_hooks


def has_accumulation_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def rearm_gradient_hooks(tensor: torch.Tensor) -> None:
    """After `swap_tensors`, a tensor still lists its hooks, but autograd no longer calls them."""
    if hooks := tensor._backward_hooks:
        tensor._backward_hooks = hooks
    if hooks := tensor._post_accumulate_grad_hooks:
        tensor._post_accumulate_grad_hooks = hooks


def global_module_hooks() -> list[Mapping[int, Any]]:
    """The tables of hooks that apply to every module."""
    tables = vars(torch.nn.modules.module)
    kinds = ("forward", "forward_pre", "backward", "backward_pre")
    return [tables[f"_global_{kind}_hooks"] for kind in kinds]


class _Direct:
    @staticmethod
    def apply(function: Callable[..., Any], _preserve: bool, *args: Any) -> Any:
        return function(*args)


def _idle(*_args: Any, **_kwargs: Any) -> Iterator[None]:
    yield


# Later releases call a second generator, whose name begins alike.
_WITHOUT_CHECKPOINTING = {"CheckpointFunction": _Direct} | {
    name: _idle
    for name in vars(torch.utils.checkpoint)
    if name.startswith("_checkpoint_without_reentrant_generator")
}


@contextmanager
def checkpointing_off() -> Iterator[None]:
    """Inside, `torch.utils.checkpoint` just calls its function, however it was imported."""
    module = torch.utils.checkpoint
    saved = {name: vars(module)[name] for name in _WITHOUT_CHECKPOINTING}
    vars(module).update(_WITHOUT_CHECKPOINTING)
    try:
        yield
    finally:
        vars(module).update(saved)


# Modules


call_with_hooks: Callable[..., Any] = torch.nn.Module._call_impl
"""The body of `Module.__call__`, which runs the hooks around `forward`."""


@contextmanager
def calls_through(call: Callable[[torch.nn.Module, Any, Any], Any]) -> Iterator[None]:
    """Inside, this thread's calls of modules go to `call(module, args, kwargs)`."""
    base: Any = torch.nn.Module
    before, thread = base._call_impl, threading.get_ident()

    def diverted(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return call(module, args, kwargs)
        return before(module, *args, **kwargs)

    base._call_impl = diverted
    try:
        yield
    finally:
        base._call_impl = before


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Strip `torch.compile` and data-parallel wrappers, which are recognised by their class."""
    # Without the compiler imported, nothing has been compiled.
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if frames and isinstance(module, frames.OptimizedModule):
        return unwrapped(module._orig_mod)
    parallel = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
    return unwrapped(module.module) if isinstance(module, parallel) else module


def is_bare_layer(module: torch.nn.Module) -> bool:
    """Whether the module is one of PyTorch's own, with no children and no forward hooks."""
    is_own = type(module).__module__.startswith("torch.nn.modules.")
    return is_own and not (module._modules or module._forward_hooks or module._forward_pre_hooks)


def own_tensors(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], set[str]]:
    """Return the parameters and buffers, Nones included, and the non-persistent buffers' names."""
    return module._parameters, module._buffers, module._non_persistent_buffers_set


def children(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Unlike `named_children`, this lists a shared module under each of its names."""
    return {name: child for name, child in module._modules.items() if child is not None}


# Optimizers


def has_custom_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether calling `step` does more than the class's own: others' hooks, or a patched method."""
    hooks = (
        *optimizer._optimizer_step_pre_hooks.values(),
        *optimizer._optimizer_step_post_hooks.values(),
    )
    tables = inspect.getmodule(torch.optim.Optimizer).__dict__
    patched = vars(optimizer).get("step")
    return bool(
        not all(getattr(hook, "makes_the_update", False) for hook in hooks)
        or tables["_global_optimizer_pre_hooks"]
        or tables["_global_optimizer_post_hooks"]
        or (patched is not None and not hasattr(patched, "_wrapped_by_lr_sched"))
    )


def count_step(steps: list[torch.Tensor]) -> None:
    if steps[0].is_cpu:
        torch._foreach_add_(steps, torch.ones((), dtype=torch.float32), alpha=1)
    else:
        torch._foreach_add_(steps, 1)


def fused_adam(
    parts: Sequence[list[torch.Tensor]], steps: list[torch.Tensor], group: Mapping[str, Any]
) -> None:
    """Call Adam's kernel directly: for a small weight, the public function's overhead dominates.

    `parts` are the weights, each kind of moment, and the gradients. `steps` include this step.
    """
    weights, first, second, *largest, gradients = parts
    if steps[0].device != weights[0].device:
        steps = list(torch.stack(steps).to(weights[0].device, non_blocking=True).unbind())
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    beta1, beta2 = map(float, group["betas"])
    settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
    moments = (first, second, largest[0] if largest else [])
    kernel(weights, gradients, *moments, steps, beta1=beta1, beta2=beta2, **settings)


def scale_of_calling_scaler() -> float | None:
    """From inside an optimizer's step, return the loss scale of any `GradScaler` that called it."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_step = frame.f_code is torch.amp.GradScaler.step.__code__
        if is_step and (scaler := frame.f_locals["self"]).is_enabled():
            return float(scaler.get_scale())
    return None


def clean_updates_of(scaler: torch.amp.GradScaler) -> int:
    """Return the number of updates without overflow since the scale last changed."""
    return int(scaler.state_dict()["_growth_tracker"])


def set_scale(scaler: torch.amp.GradScaler, scale: float, clean_updates: int) -> None:
    scaler.load_state_dict(scaler.state_dict() | {"scale": scale, "_growth_tracker": clean_updates})


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Tell schedulers that a step was taken, or they warn about the order of calls."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def without_hooks(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """The optimizer's attributes, with no hooks and no patched `step`."""
    return {
        name: type(member)() if re.fullmatch("_optimizer_(.*_)?hooks", name) else member
        for name, member in vars(optimizer).items()
        if name != "step"
    }


def unhooked_step(optimizer: torch.optim.Optimizer) -> None:
    """Call the class's own `step`, without the global hooks."""
    step: Any = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)
