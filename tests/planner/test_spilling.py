import torch
from tiny_hub import tiny_decoder

import snugfit
from snugfit.graph.costs import Cost
from snugfit.graph.io_traffic import WEAR_RATE
from snugfit.planner.pipeline import Planner


def test_where_writing_is_dear_a_long_row_writes_about_one_tensor_a_layer():
    layers, tokens, width = 16, 32_768, 256
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    model = tiny_decoder(**sizes, max_position_embeddings=tokens).requires_grad_(False)
    model.get_input_embeddings().requires_grad_(True)
    ids = torch.zeros((1, tokens), dtype=torch.long)
    graph = snugfit.capture(model, {"input_ids": ids, "labels": ids})
    tensor_bytes = 4 * tokens * width
    planner = Planner(graph, snugfit.MemoryOptimizationConfig())
    plan = planner.plan(22 * tensor_bytes, {WEAR_RATE: Cost(2e-8)})
    assert 0 < plan.spill_bytes <= layers * tensor_bytes
