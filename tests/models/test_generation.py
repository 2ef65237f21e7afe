import emulation
import peft
import pytest
import torch
import transformers
from tiny_hub import tiny_decoder

from snugfit import SnugfitWarning
from snugfit.models.generation.batched import BatchedDecoder
from snugfit.models.generation.batched_seq2seq import BatchedSeq2SeqDecoder
from snugfit.models.generation.causal import CausalDecoder
from snugfit.models.generation.sampling import DecoderSize, Request, Sampling, generate
from snugfit.models.generation.seq2seq import Seq2SeqDecoder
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


def answers(generation, prompts, sampling=None, stops=()):
    requests = (Request(prompt, 6) for prompt in prompts)
    return [*map(list, generate(generation, requests, stops, sampling or Sampling(), 0))]


def some_prompts():
    """A short one must not see what a long one left in the cache. Some begin alike."""
    first, *others = (torch.randint(1, 257, (length,)).tolist() for length in (70, 3, 70, 1))
    return [first, *others, first, first[:30], [*first[:50], *others[0]]]


def assert_generates_as_eager(model, generation):
    found = answers(generation, prompts := some_prompts())
    assert found == [greedy(model, prompt, 6) for prompt in prompts]
    assert len(set(found[0])) > 1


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
    assert_generates_as_eager(model, CausalDecoder(model, DecoderSize(3, 70, 76), PROBE))
    assert_generates_as_eager(model, BatchedDecoder(model, DecoderSize(3, 70, 76)))


@pytest.mark.parametrize("kernels", [None, "avx512"])
def test_a_batch_is_right_with_any_kernels(kernels, monkeypatch):
    emulation.use(kernels, monkeypatch)
    model = decoder("mistral", sliding_window=40, num_key_value_heads=1, tie_word_embeddings=False)
    assert_generates_as_eager(model, BatchedDecoder(model, DecoderSize(7, 70, 76)))


@pytest.mark.parametrize("kernels", [None, "avx2", "avx512_bfloat16"])
def test_a_batch_in_bfloat16_has_nearly_the_same_scores(kernels, monkeypatch):
    emulation.use(kernels, monkeypatch)
    model, prompt = decoder("llama", num_key_value_heads=1), some_prompts()[0]
    generation = BatchedDecoder(model, DecoderSize(2, 70, 76), "bfloat16")
    generation.start(1, prompt)
    for answer in ([], [5]):
        wanted = model(torch.tensor([prompt + answer])).logits[0, -1]
        assert (generation.scores({1: answer})[1] - wanted).std() < 0.05 * wanted.std()


def test_a_sampled_answer_does_not_depend_on_the_batch():
    model, prompts, stops = decoder("llama"), some_prompts(), range(0, 257, 5)
    alone, together = (
        answers(BatchedDecoder(model, DecoderSize(rows, 70, 76)), prompts, Sampling(1.0), stops)
        for rows in (1, 4)
    )
    assert alone == together
    assert alone[0] != alone[4]
    assert len({*map(len, alone)}) > 1


def test_a_shared_prefix_is_read_once(monkeypatch):
    generation, read = BatchedDecoder(decoder("llama"), DecoderSize(8, 102, 108)), []
    plain = generation._read
    monkeypatch.setattr(generation, "_read", lambda *a: read.extend(a[0]) or plain(*a))
    answers(generation, [[*range(1, 101), n, n] for n in range(8)])
    assert sum(len(tokens) for _, tokens in read) < 2 * 102 + 8 * 8


@pytest.mark.parametrize("is_batched", [False, True])
def test_a_cache_that_has_no_room_is_paged(is_batched):
    model = decoder("llama", tie_word_embeddings=False)
    if is_batched:
        generation = BatchedDecoder(model, DecoderSize(3, 70, 76), budget="min")
    else:
        generation = CausalDecoder(model, DecoderSize(3, 70, 76), PROBE, budget="min")
    assert_generates_as_eager(model, generation)
    assert locate(generation._forward.held[0][0])


ENCODER_DECODERS = {
    "t5": {"d_kv": 8, "num_layers": 2, "num_decoder_layers": 3, "initializer_factor": 3.0},
    "bart": {"encoder_layers": 1, "decoder_layers": 2, "init_std": 0.5},
}


@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize("kind", ENCODER_DECODERS)
def test_an_encoder_decoder_answers_in_waves_as_it_does_alone(kind, budget):
    sizes = {"vocab_size": 257, "d_model": 32, "decoder_start_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **ENCODER_DECODERS[kind])
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    model.generation_config.forced_bos_token_id = 7 if kind == "bart" else None
    requests = [*map(Request, some_prompts(), [20, 3, 9] * 3)]
    together = BatchedSeq2SeqDecoder(model, DecoderSize(3, 70, 70), PROBE, "float32", budget=budget)
    found, alone = (
        [*map(list, generate(generation, requests, (), Sampling(), 0))]
        for generation in (together, Seq2SeqDecoder(model, 70, 70, "float32"))
    )
    options = {"eos_token_id": None, "forced_eos_token_id": None, "use_cache": False}
    wanted = [
        model.generate(torch.tensor([prompt]), max_new_tokens=count, **options)[0, 1:].tolist()
        for prompt, count in requests
    ]
    assert found == alone == wanted
    assert together.rows == (1 if budget else 3)
    assert len({tuple(tokens[:3]) for tokens in found}) > 1


@pytest.mark.parametrize(
    ("kind", "changes", "rows"),
    [
        ("gemma2", {"sliding_window": 16}, 3),
        ("gpt_oss", {"num_local_experts": 4}, 3),
        ("bloom", {}, 1),
    ],
)
def test_a_model_that_must_be_padded_answers_in_waves_as_it_does_alone(kind, changes, rows):
    model = decoder(kind, **changes, tie_word_embeddings=False)
    generation = CausalDecoder(model, DecoderSize(3, 60, 64), PROBE)
    # The second answer outlasts the room that the first prompt leaves in the cache.
    requests = [*map(Request, (prompt[:60] for prompt in some_prompts()), [4, 9, 2, 9, 4, 9, 9])]
    found = [*map(list, generate(generation, requests, (), Sampling(), 0))]
    assert found == [greedy(model, *request) for request in requests]
    assert generation.rows == rows


def test_a_model_that_misreads_the_cache_is_found_out():
    local = {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": 16}
    model = decoder("gpt_neo", **local, tie_word_embeddings=False)
    with pytest.warns(SnugfitWarning, match="its results with one differ"):
        generation = CausalDecoder(model, DecoderSize(3, 70, 76), PROBE)
    assert_generates_as_eager(model, generation)


def test_a_hybrid_model_is_said_to_have_recurrent_layers():
    kinds = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
    model = decoder("lfm2", **kinds, tie_word_embeddings=False)
    with pytest.warns(SnugfitWarning, match=r"\(it has recurrent layers\)"):
        generation = CausalDecoder(model, DecoderSize(3, 70, 76), PROBE)
    assert_generates_as_eager(model, generation)


@pytest.mark.filterwarnings("ignore:.*eagerly:snugfit.SnugfitWarning")
def test_a_model_that_looks_ahead_is_shown_no_padding():
    sizes = {"vocab_size": 257, "emb_dim": 16, "n_layers": 1, "n_heads": 2, "init_std": 0.5}
    model = transformers.XLMWithLMHeadModel(transformers.XLMConfig(**sizes)).eval()
    with pytest.warns(SnugfitWarning, match="reads the whole text again"):
        generation = CausalDecoder(model, DecoderSize(3, 70, 76), PROBE)
    generation.start(0, [5, 6, 7])
    wanted = model(torch.tensor([[5, 6, 7, 8]])).logits[0, -1]
    torch.testing.assert_close(generation.scores({0: [8]})[0], wanted)


def test_a_learned_prompt_shifts_no_score():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model = peft.get_peft_model(decoder("llama", tie_word_embeddings=False), config)
    with pytest.warns(SnugfitWarning, match="learned prompt"):
        generation = CausalDecoder(model, DecoderSize(3, 70, 76), PROBE)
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
