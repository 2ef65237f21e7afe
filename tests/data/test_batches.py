import random

import numpy as np
import pytest

from snugfit.data.batches import (
    BatchOrder,
    choose_lengths,
    close_lengths,
    count_to_join,
    fitting_length,
    group_by_length,
    split_batch,
)
from snugfit.data.causal_examples import CausalExamples
from snugfit.data.packing import PackedExamples


def examples_of(lengths):
    examples = CausalExamples()
    for length in lengths:
        examples.tokens.add(list(range(1, length + 1)), [i >= 1 for i in range(length)])
    return examples


def test_each_epoch_sees_every_example_once_in_another_order():
    order = BatchOrder(example_count=11, batch_size=2, accumulate=2, seed=0)
    updates = list(order.updates(6))
    epochs = [
        [row for update in updates[i : i + 3] for rows in update for row in rows] for i in (0, 3)
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(11))
    assert epochs[0] != epochs[1]
    assert [len(rows) for rows in updates[2]] == [2, 1]
    assert updates == list(order.updates(6)) != list(BatchOrder(11, 2, 2, seed=1).updates(6))


def test_a_batch_is_padded_on_the_right_and_filled_to_its_size():
    batch = examples_of([2, 3]).batch([0, 1], size=3, lengths=[2, 4, 8])
    assert batch["input_ids"].tolist() == [[1, 2, 0, 0], [1, 2, 3, 0], [0] * 4]
    assert batch["labels"].tolist() == [[-100, 2, -100, -100], [-100, 2, 3, -100], [-100] * 4]


def test_micro_batches_have_one_shape_and_are_weighted_by_their_labelled_tokens():
    batch = examples_of([2, 3, 8]).batch([0, 1, 2], size=3, lengths=[8])
    pieces, weights = zip(*split_batch(batch, 2), strict=True)
    assert weights == (0.3, 0.7)
    assert [piece["labels"].shape for piece in pieces] == [(2, 8), (2, 8)]
    assert pieces[1]["input_ids"][0].tolist() == batch["input_ids"][2].tolist()
    assert len(split_batch(batch, 64)) == 3


def test_a_longer_run_pays_for_more_lengths_but_never_many():
    numerics = random.Random(0)
    examples = examples_of([numerics.randint(10, 500) for _ in range(2000)])
    order = BatchOrder(2000, 2, 1, 0)
    short, long = (choose_lengths(examples.lengths(), order, steps, 500) for steps in (3, 10**6))
    assert len(short) == 1
    assert 4 <= len(long) <= 10
    assert long[-1] == 500
    middle, longest = choose_lengths(examples.lengths(), order, 10**6, 500, most=2)
    assert (200 < middle < 350, longest) == (True, 500)
    needed = max(examples.lengths()[rows].max() for (rows,) in order.updates(3))
    assert needed <= short[0] < needed + 16


def test_no_packed_text_is_asked_to_predict_the_start_of_the_next():
    examples = CausalExamples()
    for ids in ([1, 2, 3], [1, 4]):
        examples.tokens.add(ids, [True] * len(ids))
    batch = PackedExamples(examples, 8, 0).batch([0], 1, [8])
    assert sorted(batch["labels"][batch["labels"] > 0].tolist()) == [2, 3, 4]


def test_sorted_batches_need_little_padding_and_differ_between_epochs():
    lengths = np.random.default_rng(0).integers(8, 500, 4000)
    groups = list(group_by_length(lengths, 8, 500).values())
    order = BatchOrder(4000, 8, 1, 0, groups, lengths)
    first, second = ([rows for (rows,) in order.epoch(epoch)] for epoch in (0, 1))
    assert sorted(row for rows in first for row in rows) == list(range(4000))
    assert len({*map(frozenset, first)} & {*map(frozenset, second)}) < 10
    padded = close_lengths(lengths, 8, 500)
    tokens = sum(len(rows) * fitting_length(padded, lengths[rows].max()) for rows in first)
    assert tokens < 1.05 * lengths.sum()


@pytest.mark.parametrize(
    ("lengths", "most_tokens", "expected"),
    [([50] * 8, 4096, 4), ([50] * 8, 150, 2), ([2000] + [20] * 7, 10**6, 1)],
)
def test_batches_are_joined_unless_that_pads_more_than_reading_takes(
    lengths, most_tokens, expected
):
    order = BatchOrder(len(lengths), 1, 4, seed=0)
    assert count_to_join(np.array(lengths), order, 128, most_tokens) == expected
