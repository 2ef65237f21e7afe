import importlib.util
import pickle
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import snugfit

ROOT = Path(__file__).parents[1]


def test_every_public_name_can_be_imported_and_no_other():
    assert [getattr(snugfit, name).__name__ for name in snugfit.__all__] == snugfit.__all__
    with pytest.raises(AttributeError, match="Planner"):
        snugfit.Planner  # noqa: B018


def test_type_checkers_see_the_same_public_names():
    source = Path(snugfit.__file__).read_text()
    assert sorted(re.findall(r"(\w+) as \1\b", source)) == snugfit.__all__


def test_the_command_loads_without_pytorch():
    code = "import sys, snugfit.cli.app; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_set_budget_loads_without_transformers():
    code = "import sys, snugfit; snugfit.set_budget; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_collector_runs_again_once_a_command_has_loaded_its_libraries():
    code = (
        "import gc; from snugfit.display import libraries; libraries.quieten = gc.isenabled\n"
        "with libraries.loading(): assert not gc.isenabled()\n"
        "assert gc.isenabled() and gc.get_freeze_count()"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_budget_error_crosses_a_process_boundary():
    error = pickle.loads(pickle.dumps(snugfit.BudgetError("too small", 7)))
    assert (str(error), error.minimum_bytes) == ("too small", 7)
    assert isinstance(error, snugfit.OptimizationError)
    assert isinstance(error, snugfit.SnugfitError)


def test_private_pytorch_is_used_in_one_package():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]")
    users = {p.parent.name for p in (ROOT / "src").rglob("*.py") if private.search(p.read_text())}
    assert users == {"private_torch"}


def test_a_commands_help_is_plain_and_imports_nothing_large():
    command = [sys.executable, "-X", "importtime", "-m", "snugfit", "train", "-h"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert finished.stdout.startswith("Usage: snugfit train [OPTIONS]")
    assert "\x1b" not in finished.stdout
    assert not re.search(r"\| +(torch|numpy|pydantic)$", finished.stderr, re.M)


def test_no_class_name_is_defined_twice():
    sources = (path.read_text() for path in (ROOT / "src").rglob("*.py"))
    names = Counter(name for text in sources for name in re.findall(r"^class (\w+)", text, re.M))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize(
    ("pattern", "owners"),
    [
        (r"torch\.cuda|is_cuda|devices\.cuda|[\"']cuda[\"']", ("devices",)),
        (r"sys\.platform|/proc/", ("system",)),
        (
            r"[\"'](generation|regression|sequence-to-sequence|[a-z-]+-classification)[\"']",
            ("tasks",),
        ),
    ],
)
def test_only_their_own_code_names_a_device_a_system_or_a_task(pattern, owners):
    package = ROOT / "src/snugfit"
    users = (path for path in package.rglob("*.py") if re.search(pattern, path.read_text()))
    assert {path.relative_to(package).parts[0] for path in users} == {*owners}


def test_pytorch_is_a_library_wherever_it_is_installed(tmp_path):
    (tmp_path / "torch").symlink_to(Path(importlib.util.find_spec("torch").origin).parent)
    code = (
        "import torch; from snugfit.tracing.bytecode import is_users\n"
        "print(torch.__file__, is_users(torch.nn.Linear), is_users(torch.nn.functional.relu))"
    )
    said = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert said == f"{tmp_path / 'torch/__init__.py'} False False\n"
