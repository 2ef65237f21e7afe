"""Records the operations that PyTorch dispatches, while fake tensors stand in for real ones.

The model keeps its own parameters, so autograd, ties and closures work as they always do. A real
tensor is swapped for a fake only on its way into a kernel, and so is never read or written.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from snugfit import native, private_torch
from snugfit.devices.interface import Device
from snugfit.graph import operations as ops
from snugfit.graph.operations import Handle, Operation, Phase, TorchName
from snugfit.graph.step_graph import CompiledKernels, GraphBuilder
from snugfit.graph.symbolic_sizes import evaluate
from snugfit.graph.values import ITEM_BYTES, Role, Tier, Value, View
from snugfit.tracing import op_schemas, value_sizes
from snugfit.tracing.fake_tensor_cache import FakeTensorCache
from snugfit.tracing.graph_breaks import GraphBreak
from snugfit.tracing.guards import TraceGuard, refuse_count
from snugfit.tracing.pytree import tensors_in
from snugfit.weights.storage import FileBytes, PackedBytes, plain_bytes, type_name
from snugfit.weights.stored_weight import StoredWeight

_DEVICE = private_torch.operator_named("prim.device.default")
_NEW_EMPTY, _AS_STRIDED = torch.ops.aten.new_empty.default, torch.ops.aten.as_strided.default


class Recorder(private_torch.DispatchMode):
    """Builds a graph from the operations that PyTorch dispatches.

    `slots` collects the caller's objects that the graph names, and `seen` each real tensor.
    `changes` counts the in-place changes, and `dispatches` all operations. `intercept(operator,
    args, dispatch)` may give an operation's result in the recorder's place. `count_sizes` are
    the varying sizes that await operations sized by values. `refilled` has the ids of the real
    tensors that shadow runs write to, and `inputs` the batch's fakes.
    """

    def __init__(
        self, guard: TraceGuard, names: Mapping[int, str], forward_only: bool, device: Device
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device, self.builder = device, GraphBuilder(tier=device.tier)
        if device.is_host and native.instruction_sets():
            self.builder.compiled = CompiledKernels(native.best_types())
        self.slots: list[Any] = []
        self.seen: dict[int, torch.Tensor] = {}
        self.symbols: dict[str, str] = {}
        self.sizes: dict[str, int] = {}
        self.count_sizes: list[Any] = []
        self.refilled: set[int] = set()
        self.inputs: list[torch.Tensor] = []
        self._numbers: dict[Hashable, int] = {}
        self.phase = Phase.FORWARD
        self.changes = self.dispatches = 0
        self.intercept: Callable[[Any, Any, Any], Any] = lambda *_: None
        self._guard = guard
        self._names = names
        self._forward_only = forward_only
        self._paused = False
        self._decomposed_kind: str | None = None
        self._cache = FakeTensorCache()
        self._fakes: dict[int, torch.Tensor] = {}
        # Storages are held so that their ids stay theirs.
        self._current: dict[int, tuple[torch.UntypedStorage, int]] = {}
        self._stand_ins: dict[int, tuple[torch.UntypedStorage, torch.Tensor]] = {}

    def for_backward(self) -> "Recorder":
        """A weak reference, for an autograd node to keep.

        The recorder's fakes hold that node, and no collector can see a cycle through autograd.
        """
        proxy: Recorder = weakref.proxy(self)
        return proxy

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def slot_for(self, held: object) -> int:
        self.slots.append(held)
        return len(self.slots) - 1

    def add_input(self, fake: torch.Tensor, name: str) -> None:
        """Give `fake` the next slot, which each step fills with a tensor of its batch."""
        nbytes = self._number(fake.untyped_storage().nbytes())
        value = Value(nbytes, Role.INPUT, self._tier_of(fake), self.slot_for(None), name)
        self._assign(fake, self.builder.add_value(value))
        self.inputs.append(fake)

    def record(self, name: str, args: Sequence[Any], results: Sequence[Any], **flags: Any) -> None:
        """Add an operation on tensors, whose `results` are new fake tensors."""
        with self.paused(), private_torch.without_function_modes():
            self._add(name, self._encode(self._fake(args)), results, **flags)

    def record_draw(self, name: str, args: Sequence[Any], results: Sequence[Any]) -> None:
        self._guard.note_draw(None)
        self.record(name, args, results, random=True)

    def new_token(self) -> torch.Tensor:
        """An empty result, which other operations take so that they run after its maker."""
        with self.paused():
            return torch.empty(0, dtype=torch.uint8, device=self.device.place)

    def view_of(self, tensor: torch.Tensor) -> View:
        with self.paused(), private_torch.without_function_modes():
            return self._view(self._fake(tensor))

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if operator is _DEVICE and private_torch.is_fake(args[0]):
            return private_torch.device_of_fake(args[0])
        self._guard.follow_backward()
        # The guard would otherwise be called for each look at a shape.
        with private_torch.without_function_modes():
            if (result := self.intercept(operator, args, self._dispatch)) is not None:
                return result
            if not self.symbols:
                return self._dispatch(operator, args, kwargs or {})
            with private_torch.symbolic_kernels():
                return self._dispatch(operator, args, kwargs or {})

    def _dispatch(self, operator: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if self._paused or operator.namespace in ("prim", "profiler"):
            return operator(*args, **kwargs)
        kind, self.dispatches = operator.overloadpacket.__name__, self.dispatches + 1
        fake_args = self._fake(args)
        fake_kwargs = {key: self._fake(item) for key, item in kwargs.items()}
        if kind.startswith("lift_fresh"):
            # Given the real constant, fake tensors let `float(torch.tensor(2.0))` through.
            result = operator(*args) if args[0] is not fake_args[0] else args[0].clone()
            self._add(ops.COPY, self._encode(fake_args), [result])
            return result
        if operator.is_view or kind in op_schemas.HIDDEN_VIEWS:
            return self._view_by(operator, fake_args, fake_kwargs)
        if torch.Tag.inplace_view in operator.tags:
            return self._reshape_in_place(operator, args[0], fake_args, fake_kwargs)

        written = self._written(operator, args, kwargs)
        try:
            kernel = op_schemas.FAKE_KERNELS.get(kind, operator)
            if written or operator.namespace != "aten":
                result = kernel(*fake_args, **fake_kwargs)
            else:
                result = self._cache.call(kernel, fake_args, fake_kwargs)
        except private_torch.VALUE_DEPENDENT:
            if kind in op_schemas.READERS:
                with self:
                    wanted = op_schemas.READERS[kind](*args, **kwargs)
                return self._guard.read(wanted, "a branch or a number")
            if kind in value_sizes.DECOMPOSITIONS and not written:
                return self._decomposed(kind, args, kwargs)
            if written or kind not in value_sizes.RESULTS:
                refuse_count(kind)
            result = self._sized_by_values(kind, args, kwargs)
        if not written:
            result = op_schemas.corrected(kind, fake_args, result)
        results = list(result) if isinstance(result, list | tuple) else [result]
        if written:
            # What is written in place comes back as itself, and is no new result.
            originals = {id(self._fake(tensor)): tensor for tensor in written}
            results = [None if id(item) in originals else item for item in results]
            if not isinstance(result, list | tuple):
                result = originals.get(id(result), result)
        elif result is not None and not tensors_in(results):
            return result
        self._record_call(operator, fake_args, fake_kwargs, results, self._fake(written))
        return result

    def _decomposed(self, kind: str, args: Any, kwargs: Any) -> Any:
        self._decomposed_kind = kind
        try:
            with self:
                return value_sizes.DECOMPOSITIONS[kind](*args, **kwargs)
        finally:
            self._decomposed_kind = None

    def _sized_by_values(self, kind: str, args: Any, kwargs: Any) -> Any:
        """The operations that count are recorded, and the results are not yet in the graph."""

        def count(tensor: torch.Tensor) -> Any:
            return self._guard.count(tensor, self._decomposed_kind or kind)

        with self:
            results = value_sizes.RESULTS[kind](count, *args, **kwargs)
        layouts = ((t.shape, t.stride(), t.dtype, t.device) for t in tensors_in(results))
        fresh = [torch.empty_strided(n, steps, dtype=d, device=p) for n, steps, d, p in layouts]
        return tuple(fresh) if isinstance(results, tuple) else fresh[0]

    def _view_by(self, operator: Any, args: Any, kwargs: Any) -> Any:
        result = self._cache.call(operator, args, kwargs)
        if any(id(t.untyped_storage()) not in self._current for t in tensors_in(result)):
            self._record_call(operator, args, kwargs, tensors_in(result), [])
        return result

    def _reshape_in_place(self, operator: Any, target: torch.Tensor, args: Any, kwargs: Any) -> Any:
        if not private_torch.is_fake(target):
            raise GraphBreak(
                f"{operator} reshapes {self._name(target)} in place", "Use a view of it"
            )
        self.changes += 1
        result = operator(*args, **kwargs)
        self._follow_growth(target)
        return result

    def _follow_growth(self, fake: torch.Tensor) -> None:
        """Allow an empty tensor to be resized, as `out=` does, and refuse that for any other."""
        known = self.builder.values[self._value(fake)]
        if self._number(fake.untyped_storage().nbytes()) > known.nbytes:
            if known.nbytes or not known.temporary:
                raise GraphBreak("a tensor is made larger in place", "Make a new one instead")
            del self._current[id(fake.untyped_storage())]
            self._add(ops.EMPTY, (), [fake])

    def _written(self, operator: Any, args: Sequence[Any], kwargs: Any) -> list[torch.Tensor]:
        written = op_schemas.written_by(operator, args, kwargs)
        for tensor in written:
            value = self.builder.values[self._value(self._fake(tensor))]
            if isinstance(tensor, StoredWeight) or value.tier.is_paged:
                raise GraphBreak(f"{operator} changes a stored weight", "Change a copy of it")
            if (
                value.role is Role.FROZEN
                and torch.is_grad_enabled()
                and any(given.requires_grad for given in tensors_in(args))
            ):
                raise GraphBreak(
                    f"{operator} writes a tensor that has a gradient into {value.name}",
                    "Detach it first, or write under torch.no_grad()",
                )
        return written

    def _record_call(
        self, operator: Any, args: Any, kwargs: Any, results: list[Any], written: list[torch.Tensor]
    ) -> None:
        kind = operator.overloadpacket.__name__
        foreign = operator.namespace != "aten"
        if not foreign and not written:
            if kind in op_schemas.EMPTIES:
                return self._add(ops.EMPTY, (), results)
            if kind in op_schemas.COPIES:
                # Inside `vmap`, a Python number can reach a conversion.
                name = ops.COPY if isinstance(args[0], torch.Tensor) else ops.FILL
                return self._add(name, self._encode(args[:1]), results)
            if fill := op_schemas.FILLS.get(kind):
                return self._add(ops.FILL, self._encode([fill(args)]), results)
        if kind in op_schemas.UNUSED_OUTPUTS:
            results[op_schemas.UNUSED_OUTPUTS[kind]] = None
        if (optional := op_schemas.OPTIONAL_OUTPUTS.get(kind)) and not args[optional[1]]:
            results[optional[0]] = None
        if kind in op_schemas.MASKED_OUTPUTS:
            results = [
                item if wanted else None for item, wanted in zip(results, args[-1], strict=True)
            ]
        if kind in op_schemas.UNUSED_ARGUMENTS:
            args[op_schemas.UNUSED_ARGUMENTS[kind]] = None
        if kind in op_schemas.PRODUCTS and isinstance(args[-1], torch.dtype):
            args, kwargs = args[:-1], {**kwargs, "out_dtype": args[-1]}
        for tensor in written:
            self._follow_growth(tensor)
        given = (*args, *kwargs.values())
        generator = next((arg for arg in given if isinstance(arg, torch.Generator)), None)
        own_generator = generator is not None
        random = op_schemas.is_random(operator, args) and not own_generator
        if random or own_generator:
            self._guard.note_draw(generator)
        skipped = op_schemas.hidden_writes(kind, args)
        encoded = self._encode(args)
        keywords = tuple((key, self._encode(item)) for key, item in kwargs.items())
        targets = {self._value(t): t for t in (*written, *(args[i] for i in skipped))}
        overwrites = tuple((old, self.builder.next_version(old)) for old in targets)
        self.changes += len(overwrites)
        for old, new in overwrites:
            self._assign(targets[old], new)
        return self._add(
            str(operator),
            encoded,
            results if tensors_in(results) else (),
            kwargs=keywords,
            overwrites=overwrites,
            pointwise=torch.Tag.pointwise in operator.tags,
            random=random,
            # Another library's operator may do anything, so it runs exactly once, in its turn.
            effect=foreign or own_generator or not (overwrites or tensors_in(results)),
            skipped_on_repeat=skipped,
        )

    def _add(self, name: str, args: Any, results: Sequence[Any], **fields: Any) -> None:
        if any(isinstance(item, list | tuple) for item in results):
            raise GraphBreak(f"{name} returns nested lists of tensors", "Use another operation")
        outputs = tuple(self._result(name, item) for item in results)
        fields.setdefault("source", self._guard.source())
        self.builder.add(Operation(name, args, outputs, phase=self.phase, **fields))

    def _result(self, name: str, fake: Any) -> View | None:
        if not isinstance(fake, torch.Tensor):
            return None
        _check_supported(fake, f"the result of {name}", self.device)
        if id(fake.untyped_storage()) in self._current:
            raise GraphBreak(
                f"{name} returns a view that its schema does not declare", "Use another operation"
            )
        nbytes = self._number(fake.untyped_storage().nbytes())
        self._assign(fake, self.builder.temporary(nbytes, fake.is_cpu))
        return self._view(fake)

    def _tier_of(self, tensor: torch.Tensor) -> Tier:
        return Tier.HOST if tensor.is_cpu else self.device.tier

    def _assign(self, fake: torch.Tensor, value: int) -> None:
        storage = fake.untyped_storage()
        self._current[id(storage)] = (storage, value)

    def _value(self, fake: torch.Tensor) -> int:
        known = self._current.get(id(fake.untyped_storage()))
        if known is None:
            raise GraphBreak(
                "a tensor comes from outside PyTorch's operations", "Make it with them"
            )
        return known[1]

    def _view(self, fake: torch.Tensor) -> View:
        layout: Any = (tuple(fake.shape), fake.stride(), fake.storage_offset())
        shape, strides, offset = self._encode(layout) if self.symbols else layout
        flags = (fake.is_conj(), fake.is_neg())
        return View(self._value(fake), type_name(fake.dtype), shape, strides, offset, *flags)

    def _number(self, number: Any) -> int:
        if not isinstance(number, torch.SymInt):
            return int(number)
        if (known := self._numbers.get(key := private_torch.size_key(number))) is None:
            formula = private_torch.size_formula(number, self.symbols)
            known = self._numbers[key] = evaluate(formula, self.sizes)
        return known

    def _encode(self, item: Any) -> Any:
        """An argument as plain data."""
        if type(item) is int:
            return item
        if isinstance(item, torch.Tensor):
            return self._view(item)
        if isinstance(item, list | tuple):
            return tuple([self._encode(part) for part in item])
        if item is None or isinstance(item, int | float | complex | str | Handle):
            return item
        if isinstance(item, torch.SymInt):
            return self._number(item)
        if isinstance(item, torch.SymFloat | torch.SymBool):
            return float(item) if isinstance(item, torch.SymFloat) else bool(item)
        if isinstance(item, torch.dtype | torch.layout | torch.memory_format):
            return TorchName(type_name(item))
        return str(item) if isinstance(item, torch.device) else Handle(self.slot_for(item))

    def _name(self, tensor: torch.Tensor) -> str:
        return self._names.get(id(tensor), f"a tensor of shape {tuple(tensor.shape)}")

    def _fake(self, item: Any) -> Any:
        """An argument with a fake for each real tensor."""
        if isinstance(item, list | tuple):
            return [self._fake(part) for part in item]
        if not isinstance(item, torch.Tensor) or private_torch.is_fake(item):
            return item
        if isinstance(item, StoredWeight):
            return self._decode(item)
        if id(item) not in self._fakes:
            self._fakes[id(item)] = self._stand_in(item, self._name(item))
            self.seen[id(item)] = item
        return self._fakes[id(item)]

    @cached_property
    def _blank(self) -> torch.Tensor:
        return torch.empty(0)

    def _stand_in(self, real: torch.Tensor, name: str) -> torch.Tensor:
        _check_supported(real, name, self.device)
        if type(real).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise GraphBreak(f"{name} is a {type(real).__name__}", "Use a plain tensor")
        if real.grad_fn is not None and not self._forward_only:
            raise _computed_outside(name)
        storage = real.untyped_storage()
        if id(storage) not in self._stand_ins:
            count = storage.nbytes() // real.element_size()
            options = {"dtype": real.dtype, "device": real.device}
            whole = self._cache.call(_NEW_EMPTY, [self._blank, [count]], options)
            is_trained = self._guard.is_trained(real) and not self._forward_only
            role = Role.TRAINABLE if is_trained else Role.FROZEN
            value = Value(storage.nbytes(), role, self._tier_of(real), self.slot_for(real), name)
            self._assign(whole, self.builder.add_value(value))
            self._stand_ins[id(storage)] = (storage, whole)
        whole = self._stand_ins[id(storage)][1]
        if whole.dtype != real.dtype:
            whole = whole.view(real.dtype)
        layout = [list(real.shape), real.stride(), real.storage_offset()]
        fake: torch.Tensor = self._cache.call(_AS_STRIDED, [whole, *layout], {})
        return fake.conj() if real.is_conj() else fake

    def _decode(self, stored: StoredWeight) -> torch.Tensor:
        """A fake for a stored weight. Only a frozen weight is decoded afresh at each use."""
        name, weight = self._name(stored), stored.weight
        self.seen[id(stored)] = stored
        if stored.device != self.device.place:
            raise _elsewhere(name, stored, self.device)
        if self._guard.is_trained(stored) and not self._forward_only:
            if not stored.is_leaf:
                raise _computed_outside(name)
            return stored.window(self._filed(stored, weight.shape, name, Role.TRAINABLE))
        if isinstance(plain := plain_bytes(weight.stored), FileBytes):
            whole = self._filed(plain, plain.shape, name, Role.FROZEN)
        else:
            whole = self._stand_in(plain, name)
        if whole.dtype != weight.dtype:
            source, whole = self._view(whole), whole.new_empty(weight.shape, dtype=weight.dtype)
            if isinstance(weight.stored, PackedBytes):
                source = replace(source, packing=weight.stored.packing)
            self._add(ops.DECODE, (source,), [whole])
        return stored.window(whole)

    def _filed(
        self, held: FileBytes | StoredWeight, shape: tuple[int, ...], name: str, role: Role
    ) -> torch.Tensor:
        if id(held) not in self._fakes:
            fake = self._fakes[id(held)] = torch.empty(
                shape, dtype=held.dtype, device=self.device.place
            )
            density = held.file.density if isinstance(held, FileBytes) else 1
            value = Value(fake.nbytes, role, Tier.FILE, self.slot_for(held), name, density=density)
            self._assign(fake, self.builder.add_value(value))
        return self._fakes[id(held)]


def _computed_outside(name: str) -> GraphBreak:
    return GraphBreak(
        f"{name} was computed outside the step, from tensors that need gradients",
        "Compute it inside the model or the loss function, or detach it",
    )


def _elsewhere(name: str, tensor: torch.Tensor, device: Device) -> GraphBreak:
    return GraphBreak(f"{name} is on {tensor.device}", f"Move it to {device.place}, with the model")


def _check_supported(tensor: torch.Tensor, name: str, device: Device) -> None:
    if tensor.device.type != "cpu" and tensor.device != device.place:
        raise _elsewhere(name, tensor, device)
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise GraphBreak(f"{name} is sparse or nested", "Use dense tensors (as with sparse=False)")
    if type_name(tensor.dtype) not in ITEM_BYTES:
        raise GraphBreak(f"{name} has the type {tensor.dtype}", "Use an ordinary number type")
