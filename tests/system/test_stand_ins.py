"""The systems' tests and the doctor's step, with other allocators and with macOS's calls."""

import ctypes.util
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="these stand in on a PC"
)
HERE = Path(__file__).parent
TESTS = ("pytest", "-q", "-m", "not slow", "-p", "no:cacheprovider", HERE / "test_memory.py")


def assert_passes(start, *more_tests, **variables):
    options = {"env": os.environ | variables, "capture_output": True, "text": True}
    finished = subprocess.run([sys.executable, start, *TESTS, *more_tests], **options)
    assert finished.returncode == 0, finished.stdout
    finished = subprocess.run([sys.executable, start, "snugfit.doctor.step_check", "{}"], **options)
    checks = json.loads(finished.stdout.splitlines()[-1])["checks"]
    assert [check[1] for check in checks] == [True] * 4, checks


def library(name):
    return ctypes.util.find_library(name) or pytest.skip(f"{name} is not installed")


@pytest.mark.parametrize("name", ["jemalloc", "tcmalloc_minimal", "mimalloc"])
def test_a_step_keeps_its_budget_with_another_allocator(name):
    assert_passes("-m", LD_PRELOAD=library(name))


def test_a_step_keeps_its_budget_with_macoss_calls():
    assert_passes(HERE / "as_macos.py", HERE / "test_files.py", MallocSpaceEfficient="1")


def test_on_macos_the_command_starts_again_with_a_lean_heap_and_the_library_warns(tmp_path):
    start, options = [sys.executable, HERE / "as_macos.py"], {"cwd": tmp_path, "text": True}
    (tmp_path / "asking.py").write_text(
        "import resource; from snugfit.cli import app; from snugfit import system\n"
        "print(system.heap_problem(), resource.getrlimit(resource.RLIMIT_NOFILE)[0], flush=True)\n"
        "app.app = lambda arguments, **_: print(arguments); app.main()"
    )
    limited = ["sh", "-c", 'ulimit -Sn 256; PYTHONPATH=. exec "$@"', "sh"]
    said = subprocess.check_output([*limited, *start, "asking", "plan", "a b"], **options)
    before, after, arguments = said.splitlines()
    assert "Start Python with MallocSpaceEfficient=1" in before
    assert (after.split()[0], arguments) == ("None", "['plan', 'a b']")
    assert int(after.split()[1]) > 256


def test_an_allocator_that_is_not_known_is_reported(tmp_path):
    source = "void *__libc_malloc(long); void *malloc(long n) { return __libc_malloc(n); }"
    compiling = ["cc", "-w", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "own.so"]
    subprocess.run(compiling, input=source, text=True, check=True)
    code = "from snugfit.devices.cpu import *; print(system.IS_TESTED, *CPU.caveats())"
    environment = os.environ | {"LD_PRELOAD": str(tmp_path / "own.so")}
    said = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert said.startswith("False Freed memory may count against the budget")
