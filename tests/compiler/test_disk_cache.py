import json
import os
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from oracle import SMALLEST, adamw, assert_like_eager, squared
from tiny import blocks, noise

import snugfit
from snugfit import system
from snugfit.compiler import autotuning, disk_cache
from snugfit.devices.cpu import CpuDevice
from snugfit.planner.search.budget_search import Search


def plan(model=None, rows=8, config=SMALLEST, **options):
    """As a new process would."""
    autotuning._measured.clear()
    step = snugfit.TrainStep(
        model or blocks(), budget="min", loss_fn=squared, config=config, **options
    )
    return step.plan(torch.ones(rows, 16))


def files():
    return list(Path(os.environ["SNUGFIT_CACHE"], "plans").iterdir())


def test_the_same_job_takes_its_plan_from_the_cache_without_timing_or_searching(monkeypatch):
    first = plan()
    monkeypatch.setattr(autotuning._Trial, "best", lambda *_: pytest.fail("timed"))
    monkeypatch.setattr(
        Search,
        "fastest",
        lambda self, *a, real=Search.fastest: (
            pytest.fail("searched") if self._costs else real(self, *a)
        ),
    )
    second = plan()
    assert (first.cached, second.cached) == (False, True)
    assert [(s.index, s.offsets) for s in second.steps] == [
        (s.index, s.offsets) for s in first.steps
    ]
    assert [json.loads(path.read_text())["format_version"] for path in files()] == [1]


def test_times_that_were_taken_on_a_busy_machine_are_corrected(monkeypatch):
    def timed_at(seconds):
        monkeypatch.setattr(CpuDevice, "seconds", lambda _, thunk: (thunk(), seconds)[1])
        return plan().step_seconds

    busy, idle = timed_at(2.0), timed_at(1.0)
    assert idle == pytest.approx(busy / 2, rel=0.01)
    assert timed_at(2.0) == idle


def test_a_cached_plan_gives_eagers_bits():
    for cached in (False, True):
        found = assert_like_eager(blocks(), noise(8, 16), optimizer=adamw, budget="min")
        assert found.cached == cached


def test_all_that_a_plan_depends_on_is_in_its_key(monkeypatch):
    plan()
    frozen = blocks()
    frozen[1].requires_grad_(False)
    others = [{"model": m} for m in (blocks(3), blocks().eval(), frozen)]
    others += [{"rows": 9}, {"exact": True}, {"config": replace(SMALLEST, in_place=False)}]
    assert not any(plan(**other).cached for other in others)
    for module, name, changed in [
        (torch, "get_num_threads", 99),
        (system, "cpu_name", "other"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(module, name, lambda changed=changed: changed)
            patch.setattr(disk_cache, "installation", disk_cache.installation.__wrapped__)
            assert not plan().cached
    assert plan().cached


def with_wrong_order(text):
    record = json.loads(text)
    record["contents"]["recipes"][0][2]["order"].pop()
    record["checksum"] = disk_cache.digest(json.dumps(record["contents"]))
    return json.dumps(record)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:100],
        lambda text: "[]",
        lambda text: "[" * 100_000,
        lambda text: text.replace("false", "true", 1),
        with_wrong_order,
    ],
)
def test_a_damaged_file_is_reported_and_replaced(damage):
    plan()
    (path,) = files()
    path.write_text(damage(path.read_text()))
    with pytest.warns(snugfit.SnugfitWarning, match="is damaged"):
        assert not plan().cached
    assert plan().cached


def test_a_cache_that_cannot_be_written_is_noted(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SNUGFIT_CACHE", str(tmp_path / "file"))
    assert "Plans are not cached" in str(plan())


def test_only_the_latest_files_are_kept(monkeypatch):
    monkeypatch.setattr(disk_cache, "_FILES_KEPT", 2)
    for rows in (2, 3, 4):
        plan(rows=rows)
    assert len(files()) == 2
    assert plan(rows=4).cached


def test_naming_the_installation_takes_little_memory():
    tracemalloc.start()
    disk_cache.installation.__wrapped__()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 4 * 2**20
