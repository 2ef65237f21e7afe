"""Gives a CPU the instruction sets of the compiled kernels that it lacks."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

from snugfit import native
from snugfit.compiler import autotuning

NAMES = ("portable", "avx2", "avx512", "avx512_bfloat16")
_SOURCE = Path(__file__).with_name("kernels") / "emulated_avx512.c"
_BEST_TYPES = native.best_types.__wrapped__


@functools.cache
def _emulated(pair):
    with tempfile.TemporaryDirectory() as folder:
        built, headers = Path(folder) / "emulated.so", Path(native.__file__).parent
        flags = ["-shared", "-fPIC", "-O1", "-fno-strict-aliasing", "-Wno-psabi", f"-DPAIR={pair}"]
        subprocess.run(["cc", *flags, "-I", headers, _SOURCE, "-o", built, "-lm"], check=True)
        return ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(built), "emulated"))


def use(name, monkeypatch):
    """Makes the named set the best that the CPU seems to have. None leaves it with no kernels."""
    native.instruction_sets()
    real, wanted = (
        native._compiled.instruction_sets(),
        NAMES[: NAMES.index(name) + 1] if name else (),
    )
    sets = {n: real.get(n) or _emulated(1 + n.endswith("bfloat16")) for n in wanted}
    monkeypatch.setattr(native, "instruction_sets", lambda: sets)
    monkeypatch.setattr(native, "best_types", _BEST_TYPES)
    monkeypatch.setattr(autotuning, "_measured", {})
