import gc
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import peft
import psutil
import pytest
import torch
from runs import contents, prepare, run, settings_in
from tiny_hub import save_model, sums, tiny_decoder, write_rows

import snugfit
from snugfit import SnugfitError, SnugfitWarning
from snugfit.checkpoint import retention, save_load
from snugfit.commands.verify import verify
from snugfit.compiler import autotuning, disk_cache
from snugfit.inference.evaluator import Evaluator
from snugfit.models import manifests
from snugfit.models.model_reference import resolve
from snugfit.runtime.optimizers.updater import Updater
from snugfit.training.optimization import Rates
from snugfit.training.run_identity import fixed_settings

ROOT = Path(__file__).parents[2]


@pytest.fixture
def settings(tmp_path):
    return settings_in(tmp_path)


def interrupt(job, step):
    def progress(metrics, *_):
        if metrics.step == step:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        run(job, progress)


def weights(job):
    return next(job.out.glob("*model.safetensors")).read_bytes()


def losses(metrics):
    return [(m["step"], m["loss"], m["learning_rate"], m.get("eval_loss")) for m in metrics]


@pytest.mark.slow
def test_killed_a_few_times_a_run_ends_as_an_unbroken_one():
    finished = subprocess.run(
        [sys.executable, ROOT / "benchmarks/kills.py", "--kills", "3"],
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert finished.stdout.count("Yes: ") == 3


@pytest.fixture
def held_open(monkeypatch):
    """Gains the files that are open as their checkpoint is removed, which Windows would refuse."""
    found, remove = [], retention._remove

    def removing(folder):
        gc.collect()
        found.extend(f.path for f in psutil.Process().open_files() if str(folder) in f.path)
        remove(folder)

    monkeypatch.setattr(retention, "_remove", removing)
    return found


@pytest.mark.parametrize(
    "options", [{"lora_dropout": 0.2}, {"full": True, "accumulate": 3, "budget": "min"}]
)
def test_interrupted_and_moved_a_run_goes_on_bit_for_bit(settings, tmp_path, options, held_open):
    options |= {"steps": 6, "lr": 0.01, "eval": tmp_path / "sums.jsonl", "eval_every": 3}
    unbroken, broken = settings(out=tmp_path / "unbroken", **options), settings(**options)
    expected, _ = run(unbroken)
    interrupt(broken, 3)
    moved = {
        key: Path(shutil.move(getattr(broken, key), tmp_path / f"moved-{key}"))
        for key in ("out", "model", "data")
    }
    broken = replace(broken, **moved | {"model": str(moved["model"]), "eval": moved["data"]})
    found, said = run(broken)
    assert (losses(found), weights(broken)) == (losses(expected), weights(unbroken))
    assert "from step 3" in said
    assert not held_open
    assert "rounding" not in said
    assert {finding.verdict for finding in verify(broken.out, None)} == {"ok"}


def test_the_same_job_repeats_its_numerics_whatever_timing_says(
    settings, tmp_path, monkeypatch, without_compiler
):
    model = str(save_model(tmp_path / "wide", tiny_decoder(hidden_size=128, num_hidden_layers=1)))

    def kernels(name, favourite):
        for path in disk_cache.folder().glob("[0-9a-f]*.json"):
            path.unlink()
        monkeypatch.setattr(autotuning, "_measured", {})
        monkeypatch.setattr(autotuning, "_score", lambda cost: cost.kernel != favourite)
        run(job := settings(model=model, steps=1, out=tmp_path / name))
        numerics = save_load.read_contents(job.out / "checkpoints/step-000001").state["choices"]
        return set(numerics["kernels"].values())

    assert kernels("first", "onednn") == kernels("second", "plain") == {"onednn"}
    next(disk_cache.folder().glob("job-*")).write_text("{")
    with pytest.warns(SnugfitWarning, match="so it is made again"):
        assert kernels("third", "plain") == {"plain"}


def test_a_finished_run_is_left_as_it_is_and_a_lost_result_is_written_again(settings):
    run(job := settings(steps=2))
    before = contents(job.out)
    (job.out / "adapter_model.safetensors").unlink()
    assert "It has taken all its steps" in run(job)[1]
    assert contents(job.out) == before


def test_with_another_budget_it_agrees_to_rounding_and_says_so(settings, tmp_path):
    expected, _ = run(settings(steps=4, lr=0.01, out=tmp_path / "unbroken"))
    interrupt(settings(steps=4, lr=0.01), 2)
    found, said = run(settings(steps=4, lr=0.01, budget="min"))
    assert said.count("to rounding, not bit for bit: the budget was not set, and is min") == 1
    assert [m["loss"] for m in found] == pytest.approx([m["loss"] for m in expected], rel=1e-5)


def test_more_steps_stretch_the_rest_of_the_schedule(settings):
    options = {"lr": 1e-3, "schedule": "linear"}
    interrupt(settings(steps=4, **options), 2)
    interrupt(settings(steps=7, **options), 3)
    metrics, _ = run(settings(steps=7, **options))
    assert [m["learning_rate"] * 1e4 for m in metrics] == pytest.approx([10, 7.5, 5, 4, 3, 2, 1])
    metrics, said = run(settings(steps=14, max_minutes=1e-9, **options))
    assert "had 7 steps and now has 14" in said
    assert "goes back up to 0.0005" in said
    assert metrics[-1]["learning_rate"] == 5e-4


def test_a_stretched_cosine_goes_on_without_a_jump_and_ends_at_its_end():
    rates = Rates("cosine", 100, 5)
    longer = rates.stretched(40, 300)
    assert (longer.share(40), longer.share(300)) == (rates.share(40), 0)
    assert longer.share(170) == pytest.approx(rates.share(70))


def test_all_that_has_changed_is_named_and_the_folder_is_not_touched(settings, tmp_path):
    run(job := settings(steps=2, full=True, eval=tmp_path / "sums.jsonl"))
    before, rows = contents(job.out), sums()
    rows[5]["answer"] = rows[5]["answer"].replace("10", "11")
    other = tiny_decoder(rms_norm_eps=0.5)
    changed = replace(
        job,
        steps=1,
        lr=0.5,
        seed=1,
        model=str(save_model(tmp_path / "other", other)),
        data=write_rows(tmp_path / "edited.jsonl", rows),
        eval_limit=4,
    )
    with pytest.raises(SnugfitError) as caught:
        run(changed)
    facts = [
        "--lr is 0.5, and was 2e-05",
        "--seed is 1, and was 0",
        "was to take 2",
        "rms_norm_eps",
    ]
    facts += ["other has other weights", "edited.jsonl gives other tokens", "gives 4 examples"]
    assert [fact for fact in facts if fact not in str(caught.value)] == []
    assert contents(job.out) == before


def test_damage_is_named_and_only_a_run_that_never_saved_starts_again(settings):
    job = settings(steps=4, save_every=2, lora_dropout=0.1)
    expected, trained = run(job)[0], weights(job)
    checkpoints = job.out / "checkpoints"
    (checkpoints / "step-000004/optimizer.safetensors").unlink()
    (job.out / "run.json").write_text("")
    os.truncate(job.out / "template/tokenizer.json", 5)
    damaged = [finding.what for finding in verify(job.out, None) if finding.verdict == "damaged"]
    assert damaged == ["run.json", "template", "step-000004"]
    with pytest.warns(SnugfitWarning, match=r"optimizer\.safetensors is missing\. Using step 2"):
        assert (losses(run(job)[0]), weights(job)) == (losses(expected), trained)
    assert {finding.verdict for finding in verify(job.out, None)} == {"ok"}

    for path in checkpoints.glob("step-*/checkpoint.json"):
        os.truncate(path, 9)
    with pytest.raises(SnugfitError, match="Every checkpoint"):
        run(job)
    shutil.rmtree(checkpoints)
    with pytest.raises(SnugfitError, match="holds a result but no checkpoint"):
        run(job)
    assert weights(job) == trained
    snugfit.load(job.out)


def test_a_result_is_never_replaced_by_one_of_an_earlier_step(settings):
    run(short := settings(steps=2))
    run(long := settings(steps=6))
    shutil.rmtree(long.out / "checkpoints/step-000006")
    trained = weights(long)
    with pytest.raises(SnugfitError, match="holds a result of step 6"):
        run(short)
    interrupt(long, 3)
    assert weights(long) == trained


def test_an_adapter_with_a_whole_module_is_trained_further(settings, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    untied = save_model(tmp_path / "untied", base := tiny_decoder(tie_word_embeddings=False))
    peft.get_peft_model(snugfit.load(untied), config).save_pretrained(tmp_path / "adapter")
    run(job := settings(model=str(tmp_path / "adapter"), steps=2))
    assert not torch.equal(snugfit.load(job.out).lm_head.weight, base.lm_head.weight)


def test_it_saves_by_time_and_keeps_the_last_few(settings):
    run(job := settings(steps=4, save_minutes=1e-9, keep=2))
    assert sorted(path.name for path in job.out.glob("*/step-*")) == ["step-000003", "step-000004"]


def test_a_failure_in_the_middle_of_an_update_saves_nothing_more(settings, monkeypatch):
    update, job = Updater._update_one, settings(steps=5, save_every=2)

    def failing(self, parameter, *rest):
        if any(state["step"] == 4 for state in self.optimizer.state.values()):
            raise snugfit.StorageError("The disk has gone.")
        update(self, parameter, *rest)

    monkeypatch.setattr(Updater, "_update_one", failing)
    with pytest.raises(SnugfitError, match="Step 4: The disk has gone"):
        run(job)
    assert [path.name for path in job.out.glob("*/step-*")] == ["step-000002"]


def test_two_commands_cannot_write_one_folder(settings):
    job = settings(steps=1)

    def second_command(*_):
        with pytest.raises(SnugfitError, match="Another snugfit command is writing"):
            run(job)

    assert len(run(job, second_command)[0]) == 1


def test_the_best_checkpoint_by_evaluation_loss_is_kept(settings, tmp_path):
    held_out = write_rows(
        tmp_path / "other.jsonl", [{"question": "Why?", "answer": "It is so, QZ"}]
    )
    job = settings(full=True, lr=0.03, steps=12, eval=held_out, eval_every=1, keep=1)
    metrics, said = run(job)
    best = min(metrics, key=lambda line: line["eval_loss"])["step"]
    assert 1 < best < 12
    assert f"Step {best} had the lowest" in said
    assert sorted(path.name for path in job.out.glob("*/step-*")) == [
        f"step-{best:06}",
        "step-000012",
    ]
    shutil.rmtree(tmp_path / "model")
    first, second = (
        snugfit.load(job.out, best=True),
        snugfit.load(job.out / f"checkpoints/step-{best:06}"),
    )
    assert torch.equal(first.lm_head.weight, second.lm_head.weight)
    assert not torch.equal(first.lm_head.weight, snugfit.load(job.out).lm_head.weight)


def test_a_later_step_takes_the_place_of_a_damaged_best(settings, tmp_path, monkeypatch):
    job = settings(steps=4, eval=tmp_path / "sums.jsonl", eval_every=1, keep=1)
    evaluate, scripted = Evaluator.__call__, iter([0.9, 0.1, 0.5, 0.6, 0.7])
    monkeypatch.setattr(
        Evaluator, "__call__", lambda *given: replace(evaluate(*given), loss=next(scripted))
    )

    def damage(metrics, *_):
        if metrics.step == 2:
            os.truncate(job.out / "checkpoints/step-000001/weights.safetensors", 0)

    with pytest.warns(SnugfitWarning, match="set-aside-step-000001"):
        _, said = run(job, damage)
    assert "Step 2 had the lowest" in said
    assert resolve(str(job.out), best=True).manifest.step == 2


def test_the_users_files_in_a_run_are_set_aside_and_not_overwritten(settings):
    run(job := settings(steps=1))
    for name in ("chat_template.jinja", "template/tokenizer.json", "report.html"):
        (job.out / name).write_text("mine")
    _, said = run(replace(job, steps=2))
    for name in ("set-aside-chat_template.jinja", "template/set-aside-tokenizer.json"):
        assert (job.out / name).read_text() == "mine"
        assert name in said
    assert len(list(job.out.rglob("set-aside-*"))) == 2
    assert (job.out / "report.html").read_text() == "mine"
    assert "is not a report of snugfit's" in said


def test_a_failed_first_step_deletes_only_what_its_command_made(settings, tmp_path):
    run(job := settings(steps=1))
    (folder := tmp_path / "own/template").mkdir(parents=True)
    (folder / "notes.txt").write_text("mine")
    shutil.copy(job.out / "run.json", folder.parent)
    broken = tiny_decoder()
    torch.nn.init.constant_(broken.model.norm.weight, torch.nan)
    model = save_model(folder / "model", broken)
    before = contents(folder)
    with pytest.raises(SnugfitError, match="The loss is nan"):
        run(replace(job, model=str(model), out=folder.parent))
    assert before.items() <= contents(folder).items()
    assert sorted(path.name for path in folder.parent.glob("[a-z]*")) == ["run.json", "template"]


@pytest.mark.parametrize("name", ["template/a", "checkpoints/a", "config.json", ".lock", ".saving"])
def test_a_folder_with_the_users_files_under_a_runs_names_is_refused(settings, name):
    path = (job := settings(steps=1)).out / name
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(SnugfitError, match="already holds other files"):
        run(job)
    assert path.read_text() == "mine"


def test_a_peft_adapter_is_trained_further(settings, tmp_path):
    options = {"batch_size": 13, "lr": 0.02, "schedule": "constant"}
    fourth_loss = run(settings(steps=4, out=tmp_path / "four", **options))[0][3]["loss"]
    run(three := settings(steps=3, **options))
    peft.AutoPeftModelForCausalLM.from_pretrained(three.out).save_pretrained(tmp_path / "adapter")
    job = settings(model=str(tmp_path / "adapter"), out=tmp_path / "more", steps=2, **options)
    interrupt(job, 1)
    metrics, said = run(job)
    assert metrics[0]["loss"] == pytest.approx(fourth_loss, abs=1e-5)
    assert "with its own adapter" in said
    for wrong, message in (
        ({"lora": 4}, "adapter of its own"),
        ({"full": True}, "--format merged"),
    ):
        with pytest.raises(SnugfitError, match=message):
            run(replace(job, out=tmp_path / "refused", **wrong))


def test_a_result_is_on_the_disk_before_it_is_sealed(tmp_path, monkeypatch):
    (tmp_path / "weights").touch()
    flushed = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.append(os.fstat(descriptor).st_ino))
    manifests.write_manifest(tmp_path, manifests.Manifest())
    assert flushed[0] == (tmp_path / "weights").stat().st_ino


def test_a_setting_may_change_on_resuming_only_if_it_is_known_to_be_harmless(settings):
    of_the_machine = "device budget host_budget threads scratch cache worker_timeout"
    of_the_progress = "out steps epochs max_minutes save_every save_minutes keep monitor_every"
    of_the_machine += " skip_doctor verbose"
    of_the_progress += " eval_every samples early_stopping report_to"
    # What these lead to is compared instead.
    of_the_inputs = "model base revision trust_remote_code task data eval eval_limit"
    of_the_inputs += " encoding separator sheet skip_bad_rows chat_template more_data as_given"
    of_the_inputs += " dataset_config split eval_split teacher media_folder fetch_urls language"
    fixed = fixed_settings(prepare(settings(), print).settings())
    free = {field.name for field in fields(settings())} - fixed.keys()
    known = f"{of_the_machine} {of_the_progress} {of_the_inputs}".split()
    assert {name for name in free if not name.endswith("_field")} == {*known}


def test_the_scale_of_the_loss_is_resumed(settings):
    options = {"precision": "float16", "steps": 3}
    interrupt(job := settings(**options), 2)
    run(job)
    record = (job.out / "checkpoints/step-000003/checkpoint.json").read_text()
    assert '"_growth_tracker":3' in record
