"""A simulated GPU, so that the GPU tests can run where there is none.

PyTorch takes it for `cuda:0`, and follows its CUDA paths: autocast, dropout, attention's kernels,
`foreach` optimizers and a thread for the backward pass. Kernels are the CPU's. Like a GPU,
it refuses tensors of two devices in one call, its memory cannot be read from the host, and its
allocator reserves whole segments. Unlike one, it raises an error for a race between two streams,
or between a copy and the host. The files beside it simulate kernels, CUDA graphs and NVRTC.

With SIMULATED_GPU=mps it is Apple's instead, as `simulated_mps.py` describes.

It says nothing of speed, of cuBLAS, cuDNN or NCCL, or of the driver.
"""

import contextlib
import ctypes
import hashlib
import importlib.util
import itertools
import os
import subprocess
import sys
import tempfile
import types
from pathlib import Path

from filelock import FileLock

SOURCE = Path(__file__).with_suffix(".cpp")
NAME = "Simulated GPU"
IS_APPLES = os.environ.get("SIMULATED_GPU") == "mps"
_OWN = {"empty.memory_format", "empty_strided", "set_", "set_.source_Storage_storage_offset"}
_UNCHANGED = {"set_.source_Storage", "set_.source_Tensor", "is_set_to"}
_library = None


def _home():
    return Path(importlib.util.find_spec("torch").origin).parent


def library_of(source, *flags):
    """C++ text, compiled once for each build of PyTorch."""
    key = hashlib.sha256(repr((source, flags, (_home() / "version.py").read_text())).encode())
    built = Path(tempfile.gettempdir(), f"snugfit-gpu-{os.getuid()}-{key.hexdigest()[:16]}.so")
    with FileLock(built.with_suffix(".lock")):
        if not built.exists():
            partial = built.with_suffix(".part")
            command = ["c++", "-std=c++20", "-O1", "-shared", "-fPIC", "-x", "c++", "-", *flags]
            subprocess.run([*command, "-o", partial], input=source, text=True, check=True)
            partial.rename(built)
    return ctypes.CDLL(str(built))


def do(verb, a=0, b=0):
    found = _library.simulator_do(verb.encode(), ctypes.c_int64(a), ctypes.c_int64(b))
    if found < 0:
        raise RuntimeError(f"race: the host touched pinned memory under a copy, seen at {verb}")
    return found


@contextlib.contextmanager
def may_wait(allowed=True):
    """The simulation's own copies to the host are none that a real GPU would make."""
    before = do("forbid waiting", not allowed)
    try:
        yield
    finally:
        do("forbid waiting", before)


@contextlib.contextmanager
def unaccounted():
    do("unaccounted", 1)
    try:
        yield
    finally:
        do("unaccounted", 0)


def _has_own_cuda():
    return any(_home().glob("lib/libtorch_cuda*"))


def require():
    """Python goes on if `sitecustomize` fails, and the GPU tests would then all be skipped."""
    import torch

    if not (_has_own_cuda() or (torch.backends.mps if IS_APPLES else torch.cuda).is_available()):
        raise SystemExit("The simulated GPU could not be built. It needs a C++20 compiler.")


def install():
    """It does nothing to a build of PyTorch that has CUDA of its own."""
    global _library
    if _has_own_cuda():
        return
    # PEFT imports bitsandbytes if it is installed, which then loads kernels for a real GPU.
    sys.modules["bitsandbytes"] = None
    # PyTorch looks for CUDA once, as it is imported.
    paths = [f"-I{_home()}/include", f"-L{_home()}/lib", f"-Wl,-rpath,{_home()}/lib"]
    kind = ["-DAPPLE_GPU"] if IS_APPLES else []
    _library = library_of(SOURCE.read_text(), *kind, *paths, "-lc10", "-ltorch_cpu")
    _library.simulator_do.restype = ctypes.c_int64
    import torch

    generator = torch.Generator()
    _library.simulator_start(ctypes.c_void_p(generator._cdata))
    if IS_APPLES:
        import simulated_mps

        written = _OWN | simulated_mps.install(generator)
    else:
        import simulated_kernels

        _replace_torch_cuda(torch, generator)
        written = _OWN | simulated_kernels.register()
    for full_name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        space, name = full_name.split("::")
        if space == "aten" and name not in written:
            schema = torch._C._get_schema(*full_name.partition(".")[::2])
            is_view = any(r.alias_info and not r.alias_info.is_write for r in schema.returns)
            _library.simulator_serve(b"aten", name.encode(), is_view or name in _UNCHANGED)


class Event:
    def __init__(self, **_):
        self._number = None

    def record(self, stream=None):
        self._number = do("record", (stream or current_stream()).number)

    def wait(self, stream=None):
        if self._number is not None:
            do("wait", (stream or current_stream()).number, self._number)

    def synchronize(self):
        if self._number is not None:
            do("wait", -1, self._number)


class Stream:
    _numbers = itertools.cycle(range(1, 32))

    def __init__(self, device=None, number=None):
        self.number = next(self._numbers) if number is None else number

    def record_event(self):
        (event := Event()).record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        self.record_event().synchronize()


def current_stream(device=None):
    return Stream(number=do("current stream"))


@contextlib.contextmanager
def on_stream(stream):
    before = do("current stream")
    do("use stream", stream.number)
    try:
        yield
    finally:
        do("use stream", before)


def _statistics():
    reserved = do("reserved")
    sizes = {"reserved": reserved, "active": reserved - do("in free segments"), "inactive_split": 0}
    return {f"{k}_bytes": {"all": {"current": n, "peak": do("peak")}} for k, n in sizes.items()}


def _replace_torch_cuda(torch, generator):
    import simulated_graphs
    import simulated_nvrtc

    do("capability", 9)
    properties = types.SimpleNamespace(memory_clock_rate=2_619_000, memory_bus_width=5120)
    runtime = types.SimpleNamespace(
        cudaHostRegister=lambda address, nbytes, flags: do("pin", address, nbytes),
        cudaHostUnregister=lambda address: do("unpin", address),
    )
    anything = {
        "_lazy_init": lambda: None,
        "init": lambda: None,
        "set_device": lambda: None,
        "device": contextlib.nullcontext,
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "is_bf16_supported": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda: NAME,
        "get_device_capability": lambda: (do("capability"), 0),
        "get_device_properties": lambda: properties,
        "cudart": lambda: runtime,
        "synchronize": lambda: do("synchronize"),
        "empty_cache": lambda: do("empty cache"),
        "memory_reserved": lambda: do("reserved"),
        "memory_stats_as_nested_dict": _statistics,
        "max_memory_reserved": lambda: do("peak"),
        "reset_peak_memory_stats": lambda: do("reset peak"),
        "mem_get_info": lambda: (do("capacity") - do("reserved"), do("capacity")),
        "get_rng_state": generator.get_state,
        "get_rng_state_all": lambda: [generator.get_state()],
    }
    for name, function in anything.items():
        setattr(torch.cuda, name, lambda *_, function=function, **__: function())
    vars(torch.cuda).update(
        default_generators=(generator,),
        manual_seed=generator.manual_seed,
        manual_seed_all=generator.manual_seed,
        set_rng_state=lambda state, device=None: generator.set_state(state),
        set_rng_state_all=lambda states: [*map(generator.set_state, states)],
        set_sync_debug_mode=lambda mode: do("forbid waiting", mode == "error"),
        _compile_kernel=simulated_nvrtc.compile_kernel,
        CUDAGraph=simulated_graphs.Graph,
        Event=Event,
        Stream=Stream,
        current_stream=current_stream,
        stream=on_stream,
    )

    def clone(storage):
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return whole.clone().untyped_storage()

    # This build cannot make a GPU's storage by itself, and `deepcopy` does.
    torch.UntypedStorage.clone = clone
