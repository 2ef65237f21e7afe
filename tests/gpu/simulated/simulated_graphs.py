"""CUDA graphs for the simulated GPU.

As on a GPU, a capture leaves all memory and the generator as they were, and may not wait for the
device. A replay runs no Python of the caller's, and uses bare addresses, whoever has them by then.
"""

import contextlib
import types

import simulator
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

capturing = []


class _Address:
    def __init__(self, tensor):
        storage, self._dtype = tensor.untyped_storage(), tensor.dtype
        self._layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
        # A number on the host is passed to a kernel by value.
        self._kept = tensor if tensor.is_cpu or not storage.nbytes() else None
        self._kept = tensor.clone() if tensor.is_cpu and not tensor.dim() else self._kept
        array = {"shape": (storage.nbytes(),), "typestr": "|u1", "version": 2}
        self._array = {**array, "data": (storage.data_ptr(), False)}

    def tensor(self):
        if self._kept is not None:
            return self._kept
        found = types.SimpleNamespace(__cuda_array_interface__=self._array)
        storage = torch.as_tensor(found, dtype=torch.uint8, device="cuda").untyped_storage()
        return torch.empty(0, dtype=self._dtype, device="cuda").set_(storage, *self._layout)


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        from snugfit.tracing.op_schemas import hidden_writes, written_by

        kwargs, kind = kwargs or {}, operator.overloadpacket.__name__
        if operator.is_view or torch.Tag.inplace_view in operator.tags or "empty" in kind:
            return operator(*args, **kwargs)
        hidden = [args[position] for position in hidden_writes(kind, args)]
        return self.record(operator, args, kwargs, written_by(operator, args, kwargs) + hidden)

    def record(self, function, args, kwargs, written):
        with _disable_current_modes():
            with simulator.may_wait():
                simulator.do("wait", -1, simulator.do("record", simulator.do("current stream")))
                wholes = (
                    t.new_empty(0, dtype=torch.uint8).set_(t.untyped_storage()) for t in written
                )
                self.overwritten += [(_Address(t), t.to("cpu", copy=True)) for t in wholes]
            results = function(*args, **kwargs)
            addressed = tree_map_only(torch.Tensor, _Address, (args, kwargs, results))
        self.calls.append((function, *addressed))
        return results


class Graph:
    def __init__(self):
        self._recorder, self._stack = _Recorder(), contextlib.ExitStack()
        simulator.do("count graph", 1)

    def __del__(self):
        simulator.do("count graph", -1)

    def pool(self):
        return (0, 1)

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert simulator.do("current stream"), (
            "CUDA graphs must be captured on a non-default stream"
        )
        self._stack.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state())
        self._stack.enter_context(simulator.may_wait(False))
        self._stack.enter_context(self._recorder)
        capturing.append(self._recorder)
        simulator.do("capture", 1)

    def capture_end(self):
        simulator.do("capture", 0)
        capturing.pop()
        self._stack.close()
        with simulator.may_wait():
            while self._recorder.overwritten:
                address, contents = self._recorder.overwritten.pop()
                simulator.do("wait", -1, simulator.do("record", simulator.do("current stream")))
                address.tensor().copy_(contents)

    def replay(self):
        for function, *addressed in self._recorder.calls:
            args, kwargs, outs = tree_map_only(_Address, _Address.tensor, addressed)
            # A kernel's results are at the captured addresses, and take no more memory.
            with simulator.unaccounted():
                found = function(*args, **kwargs)
                for out, result in zip(tree_leaves(outs), tree_leaves(found), strict=True):
                    if torch.is_tensor(out) and out.data_ptr() != result.data_ptr():
                        out.copy_(result)
