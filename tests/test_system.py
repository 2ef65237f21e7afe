import mmap
import multiprocessing
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from snugfit import system
from snugfit.runtime.arena import Arena
from snugfit.sizes import MIB
from snugfit.weights.storage_swap import make_resident

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these read /proc")


def growth_mib(since_bytes):
    return (system.resident_bytes() - since_bytes) / MIB


def test_the_arena_is_resident_when_occupied_and_not_when_lent_or_released():
    # The first use of a kernel brings in its code and its threads.
    Arena().occupy(64 * MIB)
    torch.ones(MIB, dtype=torch.uint8).fill_(7).eq(7).all()
    system.trim_heap()
    arena, start = Arena(), system.resident_bytes()
    arena.occupy(64 * MIB)
    arena.window(0, MIB).fill_(7)
    assert growth_mib(start) == pytest.approx(64, abs=3)
    with arena.lend(MIB, 42 * MIB):
        assert growth_mib(start) == pytest.approx(24, abs=3)
    assert growth_mib(start) == pytest.approx(64, abs=3)
    assert arena.window(0, MIB).eq(7).all()
    arena.occupy(0)
    system.trim_heap()
    assert growth_mib(start) == pytest.approx(0, abs=3)


def test_weights_mapped_from_a_file_are_counted_before_they_are_read(tmp_path):
    (tmp_path / "weights").write_bytes(bytes(32 * MIB))
    with (tmp_path / "weights").open("rb") as file:
        weights = torch.frombuffer(
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=torch.float32
        )
    start = system.resident_bytes()
    span = (weights.data_ptr(), weights.nbytes)
    assert system.absent_bytes([span]) / MIB + growth_mib(start) == pytest.approx(32, abs=3)
    make_resident([weights])
    assert system.absent_bytes([span]) == 0

    weights[5000] = 7
    system.drop_file_pages(*span)
    assert system.absent_bytes([span]) == weights.nbytes - system.PAGE_BYTES
    assert weights.sum() == 7


def test_child_processes_are_counted():
    code = "held = b'x' * (64 << 20); print(flush=True); input()"
    before = system.children_bytes()
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        found = system.children_bytes()
        child.communicate(b"\n")
    assert 64 * MIB < found - before < 96 * MIB


@pytest.mark.filterwarnings("ignore:.*fork")
def test_memory_shared_with_a_forked_worker_counts_once_until_it_is_written():
    held = torch.ones(200 * MIB, dtype=torch.uint8)
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    worker.start()
    try:
        assert system.children_bytes() < 50 * MIB < 200 * MIB <= system.children_bytes(held.nbytes)
        held.numpy().fill(2)
        assert system.children_bytes() > 150 * MIB
    finally:
        worker.kill()
        worker.join()


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "held"),
    [
        ("0::/jobs/one", "jobs", "memory.max", "anon"),
        ("4:memory:/jobs/one", "memory/jobs/one", "memory.limit_in_bytes", "total_rss"),
        ("4:memory:/not/mounted", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_containers_limit_bounds_what_is_available(tmp_path, membership, folder, limit, held):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership + "\n")
    group = tmp_path / "sys/fs/cgroup" / folder
    group.mkdir(parents=True)
    (group / "memory.stat").write_text(f"{held} 400\nfile 9000\n")
    (group / limit).write_text("1000\n")
    assert system.available_bytes(tmp_path) == 600
    (group / limit).write_text("max\n")
    assert system.available_bytes(tmp_path) > MIB


WITHOUT_LINUX = """
import mmap, os, sys, torch
from snugfit import system
for module in (system, system.memory):
    module.CAN_STEER_HEAP = module.CAN_DISCARD_PAGES = False
system.memory._LINUX, system.memory._GLIBC = False, None
for name in ("pread", "preadv", "pwrite", "posix_fadvise", "posix_fallocate", "waitid"):
    delattr(os, name)
for name in [name for name in vars(mmap) if name.startswith("MADV_")]:
    delattr(mmap, name)
system.memory._opened = system.memory._page_flags = lambda *_: open("/no/such/table")

sys.path.append(sys.argv[1])
import snugfit
from oracle import adamw, assert_like_eager
from tiny import noise

model = torch.nn.Sequential(*(torch.nn.Linear(300, 300) for _ in range(3)))
plan = assert_like_eager(model, noise(4, 300), optimizer=adamw, config=None, budget="min")
assert plan.written_bytes and "not promised" in str(plan)

step = snugfit.TrainStep(model, loss_fn=lambda model, x: model(x).sum())
step(torch.ones(20_000, 300))
arena_bytes, before = step.plan(torch.ones(20_000, 300)).arena_bytes, system.resident_bytes()
step.release()
assert before - system.resident_bytes() > 0.9 * arena_bytes > 2**25
step(torch.ones(20_000, 300))
"""


def test_a_step_pages_and_gives_its_arena_back_without_linuxs_own_calls():
    command = [sys.executable, "-c", WITHOUT_LINUX, str(Path(__file__).parent)]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.skipif(not system.CAN_STEER_HEAP, reason="it needs glibc")
def test_the_libraries_pages_are_given_back_and_the_libraries_still_work():
    code = (
        "import torch; from snugfit import system\n"
        "before = system.resident_bytes(); system.drop_library_pages()\n"
        "assert before - system.resident_bytes() > 30 * 2**20\n"
        "assert (torch.ones(3, 3) @ torch.ones(3)).sum() == 9"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
