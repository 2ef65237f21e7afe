"""Follows a trace from the Python side: which module is running, and what a graph would miss."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as module_hooks
from torch.overrides import TorchFunctionMode

from snugfit import private_torch

_READS_VALUES = {
    torch.Tensor.tolist: ".tolist()",
    torch.Tensor.numpy: ".numpy()",
    torch.Tensor.__array__: "NumPy",
}
_SETS_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_READS_GRADIENT = torch.Tensor.grad.__get__  # type: ignore[union-attr]

USE_TENSORS = "Keep it in tensor operations (torch.where, masks), or move it outside the step"


class Refusal(BaseException):
    """Why a trace must stop. Not an `Exception`, so that the model's own code cannot catch it."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy


def _python_random_state() -> tuple[Any, ...]:
    _, keys, *rest = np.random.get_state()
    return (random.getstate(), np.asarray(keys).tobytes(), *rest)


class Witness(TorchFunctionMode):
    def __init__(self, model: torch.nn.Module, generators: Sequence[torch.Generator]) -> None:
        super().__init__()
        self._generators = [torch.default_generator, *generators]
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._stack: list[torch.nn.Module] = []
        self._sources: dict[int, str] = {}
        self._python_random: tuple[Any, ...] = ()
        self._torch_random: list[bytes] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Afterwards, every global generator is as it was."""
        saved = random.getstate(), np.random.get_state(), [g.get_state() for g in self._generators]
        hooks = [
            module_hooks.register_module_forward_pre_hook(self._enter_module),
            module_hooks.register_module_forward_hook(self._leave_module),
        ]
        try:
            # Moving each generator on makes even a reseeding to the present state show.
            random.random()
            np.random.random()
            self._python_random = _python_random_state()
            self._advance()
            with self:
                yield
            self._check_python_random()
            self._check_torch_random()
        finally:
            for hook in hooks:
                hook.remove()
            random.setstate(saved[0])
            np.random.set_state(saved[1])
            for generator, state in zip(self._generators, saved[2], strict=True):
                generator.set_state(state)

    def source(self) -> str:
        """The path of the module that is running, or whose backward is."""
        if self._stack:
            path = self.path_of(self._stack[-1])
        elif (number := private_torch.running_node_number()) is not None:
            return self._sources.get(number, "")
        else:
            path = ""
        self._sources.setdefault(private_torch.latest_node_number(), path)
        return path

    def path_of(self, module: torch.nn.Module) -> str:
        return str(self._paths.get(id(module), type(module).__name__))

    def place(self) -> str:
        if not self._stack:
            return "the loss function"
        return f"{self.source() or 'the model'} ({type(self._stack[-1]).__name__})"

    def note_draw(self, generator: torch.Generator | None) -> None:
        """Fake operations draw nothing, so the real generators are moved on in their stead."""
        self._check_torch_random()
        if generator is not None:
            with private_torch.without_dispatch_modes(), private_torch.without_function_modes():
                known = generator.get_state().numpy().tobytes() in self._torch_random
            if not known:
                raise Refusal(
                    "it draws from a generator that is made during the step",
                    "Make the generator once, as an attribute of the model",
                )
        self._advance()

    def _advance(self) -> None:
        with private_torch.without_dispatch_modes():
            for generator in self._generators:
                torch.rand(1, generator=generator)
        self._torch_random = self._torch_random_states()

    def _torch_random_states(self) -> list[bytes]:
        with private_torch.without_dispatch_modes(), private_torch.without_function_modes():
            return [generator.get_state().numpy().tobytes() for generator in self._generators]

    def _check_torch_random(self) -> None:
        if self._torch_random_states() != self._torch_random:
            raise Refusal("PyTorch's random state is set during the step", "Seed it outside")

    def _check_python_random(self) -> None:
        if _python_random_state() != self._python_random:
            raise Refusal(
                "it draws random numbers from Python or NumPy, and a graph would repeat one draw",
                "Draw them with torch, or outside the step as part of the batch",
            )

    def _enter_module(self, module: torch.nn.Module, _args: Any) -> None:
        self._check_python_random()
        self._stack.append(module)

    def _leave_module(self, module: torch.nn.Module, _args: Any, _output: Any) -> None:
        self._check_python_random()
        while self._stack.pop() is not module:
            pass

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function in _READS_VALUES:
            raise Refusal(f"it reads a tensor's values with {_READS_VALUES[function]}", USE_TENSORS)
        if function == _SETS_DATA:
            raise Refusal("it assigns to a tensor's .data", "Use .copy_() under torch.no_grad()")
        if function == _READS_GRADIENT and not private_torch.is_fake(args[0]):
            raise Refusal("it reads a parameter's .grad", "Use torch.autograd.grad")
        if function in (torch.Tensor.backward, torch.autograd.backward):
            raise Refusal("it calls backward() itself", "Return the loss instead")
        return function(*args, **(kwargs or {}))
