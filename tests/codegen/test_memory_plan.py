import random
from collections import Counter

from tensorkiln.codegen.memory_plan import Arena, Arenas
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


def test_arenas_stay_below_their_limit_unless_one_buffer_passes_it():
    rng, arenas, live, largest = random.Random(0), Arenas(most_bytes=4096), {}, Counter()
    peak = 0
    for _ in range(2000):
        if len(live) > 12 or (live and rng.random() < 0.5):
            arenas.release(*(place := rng.choice(list(live))))
            del live[place]
            continue
        size = 64 * rng.choice([1, 5, 20, 40, 100])
        number, start = arenas.take(size)
        assert all(
            n != number or at + x <= start or start + size <= at for (n, at), x in live.items()
        )
        live[number, start], largest[number] = size, max(largest[number], size)
        peak = max(peak, sum(live.values()))
    assert all(x.size < 4096 or x.size == largest[n] for n, x in enumerate(arenas.each))
    assert arenas.size < 1.5 * peak
