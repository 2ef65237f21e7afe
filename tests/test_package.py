import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from launching import torchrun

import snugfit

ROOT = Path(__file__).parents[1]


def test_every_public_name_can_be_imported_and_no_other():
    assert [getattr(snugfit, name).__name__ for name in snugfit.__all__] == snugfit.__all__
    with pytest.raises(AttributeError, match="Planner"):
        snugfit.Planner  # noqa: B018


def test_the_command_loads_without_pytorch():
    code = "import sys, snugfit.cli.app; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_collector_runs_again_once_a_command_has_loaded_its_libraries():
    code = (
        "import gc; from snugfit.cli import libraries; libraries.quieten = gc.isenabled\n"
        "with libraries.loading(): assert not gc.isenabled()\n"
        "assert gc.isenabled() and gc.get_freeze_count()"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_budget_error_crosses_a_process_boundary():
    error = pickle.loads(pickle.dumps(snugfit.BudgetError("too small", 7)))
    assert (str(error), error.minimum_bytes) == ("too small", 7)
    assert isinstance(error, snugfit.OptimizationError)
    assert isinstance(error, snugfit.SnugfitError)


def test_private_pytorch_is_used_in_one_module():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]")
    users = [p.name for p in (ROOT / "src").rglob("*.py") if private.search(p.read_text())]
    assert users == ["private_torch.py"]


def test_the_example_of_checkpoints_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "mkdtemp", lambda: tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/checkpoints.md").read_text(), re.S)
    exec("\n".join(blocks), {})
    assert (tmp_path / "step-000006").is_dir()


def test_the_example_of_workers_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/workers.md").read_text(), re.S)
    Path("example.py").write_text(code)
    finished = torchrun(2, "example.py")
    assert Path("checkpoints/step-000004").is_dir(), finished.stderr


@pytest.mark.parametrize(
    ("page", "printed"),
    [("library", "Plan: peak"), ("quantization", "1 tensor by GPTQ"), ("transfer", "froze")],
)
def test_the_examples_in_a_guide_run(capsys, page, printed):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)
    exec("\n".join(blocks), {})
    assert printed in capsys.readouterr().out
