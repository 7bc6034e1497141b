import cProfile
import gc
import pstats
import tracemalloc

import pytest

import tensorkiln as tk
from tests.limits import large_graphs as graphs
from tests.support.models import assert_matches

CHAINS = [graphs.elementwise_chain, graphs.mixed_chain, graphs.symbolic_chain]
WIDE = [graphs.wide_concat, graphs.wide_sum, graphs.wide_split, graphs.wide_fan_out]


def check(make, size, target):
    model, feeds, expected = make(size)
    assert_matches(tk.compile(model, target).run(feeds), [expected])


@pytest.mark.gate
def test_a_concat_too_wide_for_one_kernel_keeps_its_order(target):
    check(graphs.wide_fan_out, 70, target)


@pytest.mark.gate
def test_a_chain_longer_than_the_recursion_limit_compiles(target):
    check(graphs.mixed_chain, 1600, target)


@pytest.mark.full
@pytest.mark.parametrize("make", CHAINS)
def test_a_chain_of_20000_nodes_compiles(make, target):
    check(make, 20_000, target)


@pytest.mark.full
@pytest.mark.parametrize("make", WIDE)
def test_a_graph_2000_nodes_wide_compiles(make, target):
    check(make, 2000, target)


def cost_of(model):
    """Calls and peak bytes, which unlike a time are the same on a busy machine."""
    tk.compile(model)  # The kernels are then in the cache, whichever process compiled them.
    gc.collect()  # Otherwise earlier tests decide when garbage is collected, and so the peak.
    tracemalloc.start()
    try:
        with cProfile.Profile() as profile:
            tk.compile(model)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return pstats.Stats(profile).total_calls, peak


@pytest.mark.full
@pytest.mark.parametrize("make", [*CHAINS, graphs.wide_sum, graphs.wide_fan_out])
def test_four_times_the_graph_takes_at_most_five_times_the_work_and_memory(make):
    (calls, memory), (more_calls, more_memory) = (cost_of(make(n)[0]) for n in (400, 1600))
    assert more_calls <= 5 * calls
    assert more_memory <= 5 * memory
