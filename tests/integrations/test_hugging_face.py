import copy
from contextlib import contextmanager

import datasets
import pytest
import torch
import transformers
import trl
from oracle import assert_same
from tiny_hub import byte_tokenizer, tiny_decoder

import snugfit
from snugfit import system
from snugfit.eager import fallback
from snugfit.weights import scratch

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

SETTINGS = {
    "max_steps": 3,
    "logging_steps": 1,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-3,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 2,
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
}


def rows(count=12):
    ids = torch.randint(1, 257, (count, 9), generator=torch.Generator().manual_seed(0)).tolist()
    return [{"input_ids": row, "labels": row} for row in ids]


def plain(folder, kind=transformers.Trainer, settings=None, **more):
    arguments = transformers.TrainingArguments(str(folder), **SETTINGS | (settings or {}))
    model = tiny_decoder(attention_dropout=0.1)
    return kind(model, arguments, train_dataset=rows(), eval_dataset=rows(4), **more)


def supervised(folder, more="", kind=trl.SFTTrainer):
    data = datasets.Dataset.from_list([{"text": f"row {n:03} of {more * n}"} for n in range(12)])
    arguments = trl.SFTConfig(str(folder), **SETTINGS)
    return kind(tiny_decoder(), arguments, None, data, data, byte_tokenizer())


class Scheduled(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = outputs.loss * (1 + self.state.global_step // 2)
        return (loss, outputs) if return_outputs else loss


def mean_logit(found):
    return {"mean": float(found.predictions.mean())}


TRAINERS = {
    "plain": plain,
    "metrics from logits": lambda folder: plain(folder, compute_metrics=mean_logit),
    "smoothed labels": lambda folder: plain(folder, settings={"label_smoothing_factor": 0.1}),
    "adafactor": lambda folder: plain(folder, settings={"optim": "adafactor"}),
    "checkpointed": lambda folder: plain(folder, settings={"gradient_checkpointing": True}),
    "own loss": lambda folder: plain(folder, Scheduled),
    "supervised": supervised,
}


def history(trainer):
    timed = ("runtime", "per_second", "step_time")
    logs = trainer.state.log_history
    return [{k: v for k, v in log.items() if not k.endswith(timed)} for log in logs]


def assert_trains_alike(make, tmp_path):
    # A trainer seeds PyTorch when it is made.
    theirs = make(tmp_path / "theirs")
    theirs.train()
    ours = snugfit.set_budget(make(tmp_path / "ours"), "min")
    ours.train()
    for found, expected in zip(history(ours), history(theirs), strict=True):
        assert found == pytest.approx(expected, rel=1e-4)
    assert_same(ours.model.state_dict(), theirs.model.state_dict(), 1e-4)


@pytest.mark.filterwarnings("ignore:The step keeps being planned again")
@pytest.mark.parametrize("name", TRAINERS)
def test_all_that_is_logged_and_learned_is_as_without_a_budget(name, tmp_path):
    assert_trains_alike(TRAINERS[name], tmp_path)


@pytest.mark.parametrize("name", ["plain", "supervised"])
def test_training_and_evaluation_are_each_traced_once(name, tmp_path, monkeypatch):
    made, trace = [], fallback.trace
    monkeypatch.setattr(fallback, "trace", lambda *a, **k: made.append(1) or trace(*a, **k))
    trainer = TRAINERS[name](tmp_path)
    # The first save would change the model's config.
    trainer.args.save_strategy = "no"
    snugfit.set_budget(trainer, None).train()
    assert len(made) == 2


def test_rows_of_many_lengths_share_a_trace(tmp_path, monkeypatch):
    made, trace = [], fallback.trace
    monkeypatch.setattr(fallback, "trace", lambda *a, **k: made.append(1) or trace(*a, **k))
    theirs, ours = (supervised(tmp_path, more="so ") for _ in range(2))
    for trainer in (theirs, snugfit.set_budget(ours, None)):
        trainer.args.save_strategy = trainer.args.eval_strategy = "no"
        trainer.train()
    assert len(made) == 2
    assert_same(ours.model.state_dict(), theirs.model.state_dict(), 1e-4)


def test_a_run_resumes_from_the_trainers_own_checkpoint(tmp_path):
    whole = snugfit.set_budget(plain(tmp_path / "whole"), "min", exact=True)
    whole.train()
    resumed = snugfit.set_budget(plain(tmp_path / "resumed"), "min", exact=True)
    resumed.train(str(tmp_path / "whole" / "checkpoint-2"))
    assert_same(resumed.model.state_dict(), whole.model.state_dict())


def test_what_is_paged_is_let_go_while_the_trainer_writes_it(tmp_path, monkeypatch):
    written = set()

    @contextmanager
    def releasing():
        before = set(tmp_path.rglob("*"))
        yield
        written.update(path.name for path in set(tmp_path.rglob("*")) - before)

    monkeypatch.setattr(scratch, "releasing", releasing)
    settings = {"max_steps": 1, "eval_strategy": "no"}
    snugfit.set_budget(plain(tmp_path, settings=settings), None).train()
    assert written >= {"model.safetensors", "optimizer.pt"}


def test_a_budget_that_is_too_small_is_refused_before_any_change_and_can_be_raised(tmp_path):
    trainer = snugfit.set_budget(plain(tmp_path), "50MiB")
    before = copy.deepcopy(trainer.model.state_dict())
    with pytest.raises(snugfit.BudgetError, match="needs at least"):
        trainer.train()
    assert_same(trainer.model.state_dict(), before)
    assert snugfit.set_budget(trainer, None).train().global_step == 3


def test_a_loss_that_is_scaled_behind_the_steps_back_is_refused(tmp_path):
    class Doubling(transformers.Trainer):
        def training_step(self, model, inputs, items=None):
            (2 * self.compute_loss(model, inputs, num_items_in_batch=items)).backward()

    with pytest.raises(snugfit.SnugfitError, match="multiplies the loss by 2, but"):
        snugfit.set_budget(plain(tmp_path, Doubling), None).train()


def test_what_is_no_trainer_or_no_budget_is_named(tmp_path):
    with pytest.raises(snugfit.SnugfitError, match=r"not a Linear\. In a loop of your own"):
        snugfit.set_budget(torch.nn.Linear(1, 1), "1GiB")
    with pytest.raises(snugfit.SnugfitError, match="plenty"):
        snugfit.set_budget(plain(tmp_path), "plenty")


def test_weights_of_a_second_optimizer_get_their_gradients(tmp_path):
    def make(folder):
        trainer = plain(folder, settings={"save_strategy": "no"})
        weights = list(trainer.model.parameters())
        trainer.optimizer, second = (
            torch.optim.AdamW(weights[:3]),
            torch.optim.SGD(weights[3:], 0.1),
        )

        class Second(transformers.TrainerCallback):
            def on_optimizer_step(self, *args, **kwargs):
                second.step()

        trainer.add_callback(Second())
        return trainer

    assert_trains_alike(make, tmp_path)


def skipping(remainder):
    class Skipping(transformers.Trainer):
        calls = 0

        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = self.compute_loss(model.train(), inputs, num_items_in_batch=num_items_in_batch)
            self.calls += 1
            if self.calls % 4 != remainder:
                self.accelerator.backward(loss)
            return loss.detach()

    return Skipping


@pytest.mark.parametrize("remainder", [1, 2])
def test_a_skipped_backward_adds_nothing(remainder, tmp_path):
    assert_trains_alike(lambda folder: plain(folder, skipping(remainder)), tmp_path)


def test_a_batch_with_no_labels_does_what_the_trainer_would_do(tmp_path):
    def make(folder):
        settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
        trainer = plain(folder, settings=settings)
        trainer.train_dataset = [*rows(2), rows(1)[0] | {"labels": [-100] * 9}]
        return trainer

    assert_trains_alike(make, tmp_path)


@pytest.mark.filterwarnings("ignore::snugfit.SnugfitWarning")
def test_grpo_evaluates_as_without_a_budget(tmp_path):
    def reward(completions, **_):
        return [float(sum(map(ord, text)) % 7) for text in completions]

    def make(folder):
        data = datasets.Dataset.from_list([{"prompt": f"row {n}"} for n in range(4)])
        settings = SETTINGS | {"max_steps": 2, "num_generations": 2, "max_completion_length": 4}
        arguments = trl.GRPOConfig(str(folder), **settings)
        return trl.GRPOTrainer(tiny_decoder(), reward, arguments, data, data, byte_tokenizer())

    assert_trains_alike(make, tmp_path)


ESCAPES = {
    "own call": lambda trainer, model, inputs: model(**inputs).loss,
    "outputs": lambda trainer, model, inputs: trainer.compute_loss(model, inputs, True)[0],
    "second call": lambda t, model, inputs: t.compute_loss(model, inputs) + model(**inputs).loss,
}


@pytest.mark.parametrize("name", ESCAPES)
def test_a_training_step_that_would_escape_the_budget_is_refused(name, tmp_path):
    class Escaping(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            self.accelerator.backward(loss := ESCAPES[name](self, model, inputs))
            return loss.detach()

    trainer = snugfit.set_budget(plain(tmp_path, Escaping), None)
    with pytest.raises(snugfit.SnugfitError, match="outside the budget"):
        trainer.train()
    assert trainer.model(torch.tensor([[1, 2]])).logits.requires_grad


@pytest.mark.filterwarnings("ignore::snugfit.SnugfitWarning")
@pytest.mark.parametrize("value", [torch.Tensor.item, torch.Tensor.dim], ids=["eager", "planned"])
def test_a_log_from_inside_the_loss_is_made_once_with_the_totals_so_far(value, tmp_path):
    class Logging(trl.SFTTrainer):
        def compute_loss(self, *args, **kwargs):
            found = super().compute_loss(*args, **kwargs)
            if self.model.training:
                self.log({"own": value(found)})
            return found

    assert_trains_alike(lambda folder: supervised(folder, kind=Logging), tmp_path)


def test_the_plan_and_the_peak_can_be_read(tmp_path):
    trainer = snugfit.set_budget(plain(tmp_path), "8GiB")
    assert trainer.snugfit.plan is None
    trainer.train()
    assert 100 * 2**20 < trainer.snugfit.peak_bytes <= trainer.snugfit.plan.budget_bytes == 2**33


def test_generation_in_an_evaluation_is_not_traced(tmp_path, monkeypatch):
    def made():
        torch.manual_seed(0)
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=257, decoder_start_token_id=0, **sizes)
        arguments = transformers.Seq2SeqTrainingArguments(
            str(tmp_path), use_cpu=True, predict_with_generate=True, generation_max_length=9
        )
        return transformers.Seq2SeqTrainer(
            transformers.T5ForConditionalGeneration(config), arguments
        )

    monkeypatch.delattr(fallback, "trace")
    found, expected = (t.predict(rows(4)) for t in (snugfit.set_budget(made(), "8GiB"), made()))
    assert (found.predictions == expected.predictions).all()
    assert found.metrics["test_loss"] == expected.metrics["test_loss"]


def test_a_call_without_gradients_in_the_training_step_keeps_to_the_budget(tmp_path):
    class Greedy(transformers.Trainer):
        def training_step(self, model, inputs, *args):
            with torch.no_grad():
                model(inputs["input_ids"]).logits[..., None].repeat(1, 1, 1, 2**26)
            return super().training_step(model, inputs, *args)

    with pytest.raises(snugfit.BudgetError, match="runs eagerly: repeat would take"):
        snugfit.set_budget(plain(tmp_path, Greedy), "8GiB").train()


def test_a_peak_from_before_the_budget_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "high_water_bytes", lambda: 65 * 2**30)
    with pytest.warns(snugfit.SnugfitWarning, match="peaked at .* open it with snugfit.load"):
        snugfit.set_budget(plain(tmp_path), "64GiB")
