import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.runtime.model import package_of
from tests.support.models import (
    Fed,
    check,
    import_model,
    ints,
    random,
    reference,
    single_node,
)


def operands(heads=4, queries=5, keys=21, dtype=np.float32):
    """Q, K and V, with the batch and the lengths left open."""
    q = Fed(random(2, 4, queries, 16, dtype=dtype), ("n", 4, "queries", 16))
    k, v = (
        Fed(random(2, heads, keys, size, dtype=dtype), ("n", heads, "keys", size))
        for size in (16, 24)
    )
    return q, k, v


def mask_with_a_blind_row():
    mask = random(2, 1, 5, 21, dtype=bool)
    mask[1, 0, 3] = False
    return Fed(mask, ("n", 1, "queries", "keys"))


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        (operands(), {}),
        (operands(heads=2), {"is_causal": 1, "softcap": 2.0}),
        ((*operands(heads=1), mask_with_a_blind_row()), {"scale": 0.3}),
        ((*operands(), Fed(random(5, 17), ("queries", "columns"))), {}),
        ((*operands(), None, None, None, Fed(ints(3, 20), ("n",))), {"is_causal": 1}),
        (operands(), {"left_window_size": 2, "right_window_size": 1}),
    ],
)
@pytest.mark.gate
def test_it_is_one_attention_kernel(target, inputs, attributes):
    model, feeds = single_node("Attention", *inputs, opset=25, **attributes)
    check(model, feeds, target, oracle=reference)
    calls = package_of(tk.compile(model, target)).manifest.calls
    (call,) = (call for call in calls if "matmul" in call.operators)
    on_cpu = "attention" if inputs[1].shape[1] == 4 else "block_attention"
    assert call.algorithm == ("gpu_attention" if target.has_device else on_cpu)


@pytest.mark.gate
def test_one_package_decodes_from_an_empty_cache_onwards(target):
    def inputs(length, past):
        new = [
            Fed(random(1, length, size, seed=j), (1, "new", size))
            for j, size in enumerate((32, 16, 16))
        ]
        old = [Fed(random(1, 2, past, 8, seed=j), (1, 2, "past", 8)) for j in range(2)]
        attributes = {"q_num_heads": 4, "kv_num_heads": 2, "is_causal": 1}
        return single_node("Attention", *new, None, *old, opset=23, results=3, **attributes)

    steps = [inputs(6, 0), inputs(1, 6), inputs(3, 40)]
    check(steps[0][0], [feeds for _, feeds in steps], target, oracle=reference)


def test_heads_that_do_not_divide_are_refused():
    with pytest.raises(tk.TensorkilnError, match="4 query heads cannot share the 3 of K"):
        import_model(single_node("Attention", *operands(heads=3), opset=23)[0])


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding_at_any_length(target, interleaved):
    def inputs(length):
        x = Fed(random(2, 3, length, 12), ("n", 3, "length", 12))
        positions = Fed(random(2, length, dtype=np.int64) % 50, ("n", "length"))
        tables = random(50, 4), random(50, 4, seed=1)
        attributes = {"interleaved": interleaved, "rotary_embedding_dim": 8}
        return single_node("RotaryEmbedding", x, *tables, positions, opset=23, **attributes)

    check(inputs(5)[0], [inputs(5)[1], inputs(1)[1]], target, oracle=reference)
