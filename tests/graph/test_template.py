import copy

import pytest
import torch
import transformers
from oracle import assert_same, gradients, squared
from replay import replay
from tiny import Function, blocks
from torch import nn

import snugfit
from snugfit.tracing.tracer import Job, default_loss, trace

UNTILED = snugfit.MemoryOptimizationConfig(max_memory_usage="min", tile=False)


def test_one_trace_of_a_decoder_serves_every_length_bit_for_bit():
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(50, (3, 7))
    reference = copy.deepcopy(model)
    traced = trace(
        Job(model, {"input_ids": ids, "labels": ids}, default_loss), varying={"length": 7}
    )
    for length in (2, 7, 40):
        ids = torch.randint(50, (3, length))
        loss, _ = replay(traced, [ids, ids], UNTILED, length=length)
        expected = reference(input_ids=ids, labels=ids).loss
        expected.backward()
        assert loss == expected
        assert_same(gradients(model), gradients(reference))


def test_a_size_outside_what_was_traced_is_refused():
    model = Function(lambda m, x: m.a(x) * (2 if x.shape[0] < 10 else 3), a=nn.Linear(4, 4))
    template = trace(Job(model, torch.randn(7, 4), squared), varying={"rows": 7}).template
    assert template.bind(rows=9).values[0].nbytes == 9 * 4 * 4
    for rows in (10, 1):
        with pytest.raises(snugfit.CaptureError, match="holds only where"):
            template.bind(rows=rows)
    with pytest.raises(snugfit.CaptureError, match="takes the sizes"):
        template.bind()


def test_a_concrete_trace_is_a_template_with_no_sizes():
    template = trace(Job(blocks(1), torch.randn(3, 16), squared)).template
    assert template.bind() is template.graph
