import gc
import os
import platform
import signal

import emulation
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from snugfit.compiler import step_compiler

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck]
)
settings.register_profile(
    "thorough", settings.get_profile("seeded"), max_examples=2000, phases=[Phase.generate]
)
settings.load_profile("seeded")

# The default precision and the kernels depend on the CPU. A test that wants AVX-512 asks for it.
if platform.machine() in ("x86_64", "AMD64"):
    os.environ.setdefault("ATEN_CPU_CAPABILITY", "avx2")

# A shell's background job starts out ignoring Ctrl-C, which several tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="module")
def imports_frozen():
    """Each plan under a budget collects garbage, and would go through all that tests import."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SNUGFIT_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def plans(monkeypatch):
    """Gains each plan that a step makes."""
    made, compile_step = [], step_compiler.compile_step

    def noted(*arguments):
        made.append((compiled := compile_step(*arguments)).plan)
        return compiled

    monkeypatch.setattr(step_compiler, "compile_step", noted)
    return made


@pytest.fixture
def without_compiler(monkeypatch):
    """As after an installation with no C compiler, where PyTorch's kernels are timed and chosen."""
    emulation.use(None, monkeypatch)
