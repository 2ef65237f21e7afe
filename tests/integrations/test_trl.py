"""TRL's trainers for preferences and rewards, with the whole step planned."""

import datasets
import peft
import pytest
import transformers
import trl
from oracle import assert_same
from tiny_hub import byte_tokenizer, save_model, tiny_decoder

import snugfit

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

SETTINGS = {
    **{"max_steps": 8, "logging_steps": 1, "per_device_train_batch_size": 6, "learning_rate": 1e-3},
    **{"use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no"},
}


def data(row):
    rows = [{"prompt": f"say {'so ' * (n % 5)}{n}:", **row(n)} for n in range(48)]
    return {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": byte_tokenizer()}


def preference(model, folder, **more):
    pairs = data(lambda n: {"chosen": " yes" * (1 + n % 3), "rejected": " no" * (1 + n % 4)})
    return trl.DPOTrainer(model, args=trl.DPOConfig(folder, **SETTINGS), **pairs, **more)


def unpaired(model, folder, **more):
    rows = data(lambda n: {"completion": " yes" * (1 + n % 3), "label": n * n % 7 < 2})
    return trl.KTOTrainer(model, args=trl.KTOConfig(folder, **SETTINGS), **rows, **more)


def rewarded(model, folder, **more):
    def reward(completions, **_):
        return [float(sum(text.encode()) % 7) for text in completions]

    arguments = trl.GRPOConfig(
        folder, **SETTINGS, num_generations=2, max_completion_length=4, beta=0.1
    )
    return trl.GRPOTrainer(model, reward, arguments, **data(lambda _: {}), **more)


def logs(trainer):
    timed = ("runtime", "per_second", "step_time")
    return [
        {k: v for k, v in x.items() if not k.endswith(timed)} for x in trainer.state.log_history
    ]


@pytest.mark.parametrize("is_adapted", [False, True])
@pytest.mark.parametrize("make", [preference, unpaired, rewarded])
def test_the_logs_and_the_weights_are_as_without_a_budget(make, is_adapted, tmp_path, plans):
    model, trainers = str(save_model(tmp_path / "model")), []
    for has_budget in (False, True):
        transformers.set_seed(0)
        trainer = make(model, str(tmp_path), peft_config=peft.LoraConfig() if is_adapted else None)
        (snugfit.set_budget(trainer, None) if has_budget else trainer).train()
        trainers.append(trainer)
    theirs, ours = trainers
    for found, expected in zip(logs(ours), logs(theirs), strict=True):
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert_same(ours.model.state_dict(), theirs.model.state_dict(), 1e-4)
    assert len(plans) <= 5


def test_the_head_is_computed_in_narrow_chunks(tmp_path):
    model = save_model(tmp_path / "model", tiny_decoder(vocab_size=9000))
    trainer = snugfit.set_budget(preference(str(model), str(tmp_path)), None)
    trainer.args.max_steps = 1
    trainer.train()
    products = (s.operation.args[1] for s in trainer.snugfit.plan.steps if s.operation.kind == "mm")
    assert max(max(right.shape) for right in products) < 9000


@pytest.mark.parametrize("is_adapted", [False, True])
def test_batched_generation_follows_the_weights_as_they_are_trained(is_adapted, tmp_path):
    """With one token to choose from, it must write what transformers does."""
    model = str(save_model(tmp_path / "model", tiny_decoder(initializer_range=0.3)))
    adapter = peft.LoraConfig(init_lora_weights=False) if is_adapted else None
    trainer, compared = rewarded(model, str(tmp_path), peft_config=adapter), []
    own = trainer._generate_single_turn
    snugfit.set_budget(trainer, None, batch_generation=True)
    batched, settings = trainer._generate_single_turn, trainer.generation_config

    def both(*given):
        settings.top_k = 1
        compared.append((batched(*given)[0], own(*given)[0]))
        settings.top_k = 0
        return batched(*given)

    trainer._generate_single_turn, trainer.args.learning_rate = both, 0.05
    trainer.train()
    assert len(compared) == SETTINGS["max_steps"]
    assert all(found == wanted for found, wanted in compared)


def test_batched_generation_refuses_what_it_cannot_follow(tmp_path):
    model = str(save_model(tmp_path / "model"))
    with pytest.raises(snugfit.SnugfitError, match="not for a DPOTrainer"):
        snugfit.set_budget(preference(model, str(tmp_path)), None, batch_generation=True)
    (trainer := rewarded(model, str(tmp_path))).args.min_p = 0.1
    with pytest.raises(snugfit.SnugfitError, match="cannot follow min_p"):
        snugfit.set_budget(trainer, None, batch_generation=True)
