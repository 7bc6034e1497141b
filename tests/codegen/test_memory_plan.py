import random

from tensorkiln.codegen.memory_plan import Arena
from tensorkiln.runtime.abi import ALIGNMENT


def test_live_buffers_never_overlap_and_memory_is_reused():
    rng, arena, live, peak = random.Random(0), Arena(), {}, 0
    for _ in range(2000):
        if len(live) > rng.randint(0, 12):
            arena.release(start := rng.choice(list(live)))
            del live[start]
            continue
        size = rng.randint(1, 5000)
        start = arena.take(size)
        assert start % ALIGNMENT == 0
        assert start + size <= arena.size
        assert all(start + size <= other or end <= start for other, end in live.items())
        live[start] = start + size
        peak = max(peak, sum(end - other for other, end in live.items()))
    assert arena.size < 2 * peak < arena.requested


def test_freed_neighbours_merge():
    arena = Arena()
    starts = [arena.take(640) for _ in range(4)]
    for start in (starts[0], starts[2], starts[1]):
        arena.release(start)
    assert (arena.take(3 * 640), arena.size) == (0, 4 * 640)
