import peft
import pytest
import torch
from tiny_hub import tiny_decoder

from snugfit import SnugfitWarning
from snugfit.models.generation.causal import CausalDecoder
from snugfit.models.generation.sampling import Sampling, generate
from snugfit.weights.scratch import locate

PROBE = range(1, 9)


def decoder(kind, **changes):
    return tiny_decoder(kind, pad_token_id=0, initializer_range=0.2, **changes).eval()


def greedy(model, prompt, count):
    text = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            text.append(int(model(torch.tensor([text]), use_cache=False).logits[0, -1].argmax()))
    return text[len(prompt) :]


def assert_generates_as_eager(model, generation):
    """A long prompt and then a short one, which must not see what the first left in the cache."""
    for length in (70, 3):
        prompt = torch.randint(1, 257, (length,)).tolist()
        found = list(generate(generation, prompt, 6, (), Sampling(), torch.Generator()))
        assert found == greedy(model, prompt, 6)
        assert len(set(found)) > 1


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"num_key_value_heads": 1, "tie_word_embeddings": False}),
        ("gpt2", {"max_position_embeddings": 76, "tie_word_embeddings": False}),
        ("mistral", {"sliding_window": 16, "tie_word_embeddings": False}),
    ],
)
def test_the_cache_gives_the_tokens_that_reading_all_again_does(kind, changes):
    model = decoder(kind, **changes)
    assert_generates_as_eager(model, CausalDecoder(model, 76, PROBE))


def test_a_cache_that_has_no_room_is_paged():
    model = decoder("llama", tie_word_embeddings=False)
    generation = CausalDecoder(model, 76, PROBE, budget="min")
    assert_generates_as_eager(model, generation)
    assert locate(generation._forward.held[0][0])


def test_a_model_that_misreads_the_cache_is_found_out():
    local = {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": 16}
    model = decoder("gpt_neo", **local, tie_word_embeddings=False)
    with pytest.warns(SnugfitWarning, match="its results with one differ"):
        generation = CausalDecoder(model, 76, PROBE)
    assert_generates_as_eager(model, generation)


def test_a_learned_prompt_shifts_no_score():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model = peft.get_peft_model(decoder("llama", tie_word_embeddings=False), config)
    with pytest.warns(SnugfitWarning, match="learned prompt"):
        generation = CausalDecoder(model, 76, PROBE)
    assert_generates_as_eager(model, generation)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(), [0, 1, 0, 0]),
        (Sampling(1.0), [0.1, 0.5, 0.15, 0.25]),
        (Sampling(0.5), [0.029, 0.725, 0.065, 0.181]),
        (Sampling(1.0, top_k=3), [0, 0.556, 0.167, 0.278]),
        (Sampling(1.0, top_p=0.6), [0, 0.667, 0, 0.333]),
        (Sampling(1e-320), [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_chances(sampling, expected):
    logits, generator = torch.tensor([0.1, 0.5, 0.15, 0.25]).log(), torch.Generator().manual_seed(0)
    drawn = torch.tensor([sampling.choose(logits, generator) for _ in range(6000)])
    assert (drawn.bincount(minlength=4) / 6000).tolist() == pytest.approx(expected, abs=0.03)
