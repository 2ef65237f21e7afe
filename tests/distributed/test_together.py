"""Starting workers takes seconds, so one set of them goes through all of `scenarios.py`."""

import json
from pathlib import Path

from launching import torchrun


def test_three_workers_train_as_one_does(tmp_path):
    script = Path(__file__).with_name("scenarios.py")
    finished = torchrun(3, script, tmp_path)
    assert finished.returncode == 0, finished.stderr
    for rank in range(3):
        passed = json.loads((tmp_path / f"{rank}.json").read_text())
        assert len(passed) == script.read_text().count("@scenario")
