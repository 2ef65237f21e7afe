import mmap
import multiprocessing
import subprocess
import sys
import time

import pytest
import torch

from snugfit import system
from snugfit.sizes import MIB
from snugfit.weights.storage_swap import make_resident

if sys.platform != "linux":
    pytest.skip("these read /proc", allow_module_level=True)

from snugfit.system import linux


def growth_mib(since_bytes):
    return (system.resident_bytes() - since_bytes) / MIB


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
    assert [*linux.cgroup_room_bytes(tmp_path)] == [600]
    (group / limit).write_text("max\n")
    assert not [*linux.cgroup_room_bytes(tmp_path)]


def test_the_libraries_pages_are_given_back_and_the_libraries_still_work():
    code = (
        "import torch; from snugfit import system\n"
        "before = system.resident_bytes(); system.drop_library_pages()\n"
        "assert before - system.resident_bytes() > 30 * 2**20\n"
        "assert (torch.ones(3, 3) @ torch.ones(3)).sum() == 9"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
