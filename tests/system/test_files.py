"""What every system must do with files."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from snugfit import system
from snugfit.checkpoint import atomic_files
from snugfit.errors import StorageError, UsageError
from snugfit.sizes import GIB, MIB
from snugfit.training.run_folder import holding
from snugfit.weights.scratch import ScratchFile
from snugfit.weights.storage import WeightsFile

HOLDER = """
import sys, pathlib
from snugfit import system
from snugfit.training.run_folder import holding
scratch, run = map(pathlib.Path, sys.argv[1:])
with system.nameless_file(scratch) as file, holding(run):
    system.reserve_file(file.fileno(), 2**20)
    print(flush=True)
    input()
"""


def test_a_file_is_read_and_written_at_offsets_from_several_threads(tmp_path):
    file = ScratchFile(tmp_path, 64 * 4096)

    def turn(number):
        for _ in range(20):
            file.write(number * 4096, memoryview(bytes([number]) * 4096))
            file.read(number * 4096, found := memoryview(bytearray(4096)))
        return set(found)

    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(turn, range(64))] == [{number} for number in range(64)]


def test_an_offset_may_pass_4_gib_and_no_text_mode_changes_a_byte(tmp_path):
    with system.nameless_file(tmp_path) as file:
        assert system.write_at(file.fileno(), 4 * GIB + 1, memoryview(b"\r\n\x1a\n")) == 4
        assert system.read_at(file.fileno(), 4 * GIB, found := memoryview(bytearray(9))) == 5
        assert bytes(found[:5]) == b"\0\r\n\x1a\n"
        assert system.read_at(file.fileno(), 5 * GIB, found) == 0


@pytest.mark.slow
def test_over_2_gib_are_written_and_read_at_once(tmp_path):
    numbers = np.frombuffer(system.map_zeros(2 * GIB + MIB), np.uint8)
    file, numbers[-3:] = ScratchFile(tmp_path, numbers.nbytes), (1, 2, 3)
    file.write(0, numbers.data)
    numbers[-4:] = 9
    done = 0
    while count := system.read_at(file.descriptor, done, numbers.data[done:]):
        done += count
    assert (done, numbers[-4:].tolist()) == (numbers.nbytes, [0, 1, 2, 3])


def test_a_new_scratch_file_is_all_zeros(tmp_path):
    file = ScratchFile(tmp_path, MIB + 1)
    file.prefetch(0, MIB)
    file.read(0, memoryview(found := bytearray(b"x" * (MIB + 1))))
    assert (os.fstat(file.descriptor).st_size, set(found)) == (MIB + 1, {0})
    assert system.scratch_problem(tmp_path) is None


def test_a_kill_leaves_no_scratch_file_and_no_lock(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    # A virtual environment's Python on Windows would be a child of the process that is killed.
    python = sys._base_executable if os.name == "nt" else sys.executable
    command = [python, "-c", HOLDER, scratch, tmp_path / "run"]
    options = {"env": os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}}
    with subprocess.Popen(command, stdin=-1, stdout=subprocess.PIPE, **options) as holder:
        assert holder.stdout.readline()
        with pytest.raises(UsageError, match="Another snugfit command"), holding(tmp_path / "run"):
            pass
        holder.kill()
    with holding(tmp_path / "run"):
        assert not [*scratch.iterdir()]


def test_a_folder_that_stays_empty_is_removed(tmp_path):
    with holding(tmp_path / "new" / "run"):
        assert (tmp_path / "new" / "run").is_dir()
    assert not [*tmp_path.iterdir()]


def test_a_file_is_replaced_even_while_another_reader_has_it_for_a_moment(tmp_path):
    atomic_files.write_whole(path := tmp_path / "né 日本.json", b"old")
    (closing := threading.Timer(0.1, path.open("rb").close)).start()
    atomic_files.write_whole(path, b"new")
    closing.join()
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"new"]


def test_a_folder_is_renamed_whole(tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "file").write_bytes(b"x")
    system.move(tmp_path / "old", tmp_path / "new")
    system.flush(tmp_path)
    assert [path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("*/*")] == ["new/file"]
    with pytest.raises(FileNotFoundError):
        system.move(tmp_path / "old", tmp_path / "newer")


def test_weights_that_are_open_may_be_removed_and_a_missing_file_is_named(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"abc")
    file = WeightsFile(path)
    path.unlink()
    file.read(1, memoryview(found := bytearray(2)))
    assert found == b"bc"
    with pytest.raises(StorageError, match=r"Cannot open .*absent: \w"):
        WeightsFile(tmp_path / "absent")


def test_a_quoted_word_is_one_argument_to_the_shell():
    word = "my run & co"
    command = f'{system.quoted(sys.executable)} -c "import sys; print(sys.argv[1:])" '
    said = subprocess.run(command + system.quoted(word), shell=True, capture_output=True, text=True)
    assert said.stdout.strip() == str([word])
    assert system.quoted("runs/a-1") == "runs/a-1"
