"""What every system must do with memory. `make systems` also runs these under Wine and qemu."""

import mmap
import multiprocessing
import subprocess
import sys

import pytest
import torch

from snugfit import system
from snugfit.devices.cpu import CPU
from snugfit.runtime.arena import Arena
from snugfit.sizes import MIB
from snugfit.weights import scratch


def growth_mib(since_bytes):
    return (system.resident_bytes() - since_bytes) / MIB


def test_the_arena_is_resident_when_occupied_and_not_when_lent_or_released():
    # The first use of a kernel brings in its code and its threads.
    Arena().occupy(64 * MIB)
    torch.ones(MIB, dtype=torch.uint8).fill_(7).eq(7).all()
    CPU.trim()
    arena, start = Arena(), system.resident_bytes()
    arena.occupy(64 * MIB)
    arena.window(0, 64 * MIB).fill_(7)
    assert growth_mib(start) == pytest.approx(64, abs=3)
    with arena.lend(MIB, 42 * MIB):
        assert growth_mib(start) == pytest.approx(24, abs=3)
    assert growth_mib(start) == pytest.approx(64, abs=3)
    assert arena.window(MIB, 2 * MIB)[::MIB].tolist() == [7, 0]
    arena.occupy(0)
    CPU.trim()
    assert growth_mib(start) == pytest.approx(0, abs=3)


def test_mapped_memory_is_freed_with_its_last_tensor():
    start = system.resident_bytes()
    tensor = torch.frombuffer(system.map_memory(64 * MIB), dtype=torch.uint8).fill_(1)
    assert growth_mib(start) > 60
    del tensor
    assert growth_mib(start) < 8


def test_the_peak_is_known_once_it_has_passed():
    nbytes = system.high_water_bytes() - system.resident_bytes() + 64 * MIB
    wanted = system.resident_bytes() + nbytes
    torch.frombuffer(system.map_memory(nbytes), dtype=torch.uint8).fill_(1)
    assert system.resident_bytes() < wanted - 48 * MIB
    assert system.high_water_bytes() == pytest.approx(wanted, abs=8 * MIB, rel=0.01)


@pytest.mark.parametrize("piece_mib", [1, 24, 96])
def test_freed_tensors_are_given_back_whichever_the_allocator(piece_mib):
    torch.ones(MIB, dtype=torch.uint8)
    CPU.trim()
    start = system.resident_bytes()
    with CPU.steady():
        pieces = [torch.ones(piece_mib * MIB, dtype=torch.uint8) for _ in range(96 // piece_mib)]
        del pieces
        CPU.trim()
    assert not CPU.caveats()
    assert growth_mib(start) < 12


def test_a_kernels_scratch_is_measured_or_else_known_to_be_unknown():
    def work():
        torch.ones(48 * MIB, dtype=torch.uint8)

    work()
    with CPU.steady():
        found = CPU.growth_bytes(work)
    assert found is None or 40 * MIB < found < 64 * MIB


def test_untouched_memory_is_absent():
    tensor = torch.frombuffer(system.map_zeros(32 * MIB), dtype=torch.uint8)
    assert system.absent_bytes([(tensor.data_ptr(), tensor.nbytes)]) > 30 * MIB
    assert system.absent_bytes([(tensor.fill_(1).data_ptr(), tensor.nbytes)]) == 0


def test_dropping_a_files_pages_loses_nothing(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"\1" * 8 * MIB)
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    weights = torch.frombuffer(mapping, dtype=torch.uint8)
    weights[5000] = 7
    system.drop_file_pages(weights.data_ptr(), weights.nbytes)
    system.drop_pages_of([path])
    system.drop_library_pages()
    assert weights.sum() == 8 * MIB + 6


def test_a_scratch_files_mapping_and_its_calls_see_the_same_bytes(tmp_path):
    tensor = scratch.ScratchMapping(tmp_path, 4 * MIB).take(MIB).fill_(3)
    scratch.release()
    stretch = scratch.locate(tensor)
    assert stretch.read().eq(3).all()
    stretch.write(torch.full((MIB,), 5, dtype=torch.uint8))
    assert tensor.eq(5).all()


def test_a_workers_memory_is_counted():
    context = multiprocessing.get_context("spawn")
    before, (ours, theirs) = system.children_bytes(), context.Pipe()
    code = "held = b'x' * (64 << 20); pipe.send(1); pipe.recv()"
    (worker := context.Process(target=exec, args=(code, {"pipe": theirs}))).start()
    ours.recv()
    found = system.children_bytes()
    ours.send(1)
    worker.join()
    assert found - before > 64 * MIB


def test_the_system_is_described_without_pytorch():
    code = "import sys; from snugfit import system; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert system.cpu_name().strip()
    assert system.available_bytes() > 0
