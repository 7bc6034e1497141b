import math
import random
import statistics

import pytest

from tensorkiln import Target
from tensorkiln.database.store import Database
from tensorkiln.targets.kind import algorithms_of
from tensorkiln.tuning.devices import LocalDevice
from tensorkiln.tuning.measurer import Candidate, Measurer
from tensorkiln.tuning.search import EvolutionarySearch, RandomSearch
from tensorkiln.tuning.space import Space
from tests.support import models
from tests.support.models import Fed, make_model, node, single_node
from tests.tuning.models import choices_of


def conv(channels, weights, **attributes):
    image = Fed(models.random(1, channels, 19, 22))
    return single_node("Conv", image, models.random(*weights), **attributes)[0]


def attention():
    feeds = {name: models.random(1, 3, 37, 24) for name in "qkv"}
    return make_model([node("Attention", "q k v", "y")], feeds, opset=23)


def cached_attention():
    feeds = {"q": models.random(1, 4, 5, 24), **dict.fromkeys("kv", models.random(1, 2, 270, 24))}
    return make_model([node("Attention", "q k v", "y")], feeds, opset=23)


def separable():
    constants = {"d": models.random(32, 1, 3, 3), "p": models.random(24, 32, 1, 1)}
    nodes = [
        node("MaxPool", "x", "a", kernel_shape=[2, 2]),
        node("Conv", "a d", "b", group=32, pads=[1] * 4),
        node("Conv", "b p", "y"),
    ]
    return make_model(nodes, {"x": models.random(1, 32, 113, 113)}, constants=constants)


def product(dtype, op="MatMul"):
    rows = Fed(models.random(61, 300, dtype=dtype))
    return single_node(op, rows, models.random(300, 100, dtype=dtype))[0]


MODELS = {
    "matmul": product("float32"),
    "integers": product("int8", "MatMulInteger"),
    "conv": conv(32, (40, 32, 3, 3), pads=[1] * 4),
    "strided": conv(3, (24, 3, 5, 5), strides=[2, 2]),
    "separable": separable(),
    "attention": attention(),
    "cached attention": cached_attention(),
    "softmax": single_node("Softmax", Fed(models.random(50, 77)))[0],
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.full) if "cached" in x else x for x in MODELS]
)
@pytest.mark.gate
def test_schedules_drawn_from_a_space_build_and_are_right(name, target, request):
    generator, count = random.Random(0), 16 if request.config.getoption("full") else 2
    with LocalDevice() as device:
        measurer = Measurer(device, Database(), 0, timeout=60)
        for problem, _ in choices_of(MODELS[name], target)[1].values():
            space = Space(problem, ())
            points = [space.draw(generator) for _ in range(count)]
            built_kernels = measurer.build(
                Candidate(problem, x.algorithm, (), x.decisions) for x in points
            )
            assert not [record.error for record in measurer.database.records]
            assert [measurer.check(built_kernel) for built_kernel in built_kernels] == [
                None
            ] * count


@pytest.fixture
def space():
    (choice,) = choices_of(MODELS["matmul"], "llvm")[1].values()
    return Space(choice.problem, ())


@pytest.mark.parametrize("search", [RandomSearch, EvolutionarySearch])
def test_a_search_starts_from_the_default_and_never_schedules(space, search, monkeypatch):
    for algorithm in algorithms_of(Target()).values():
        monkeypatch.setattr(type(algorithm), "scheduled", None)
    points = search(0).propose(space, {}, 10)
    assert points[0] == next(iter(space.starts.values()))
    assert len(set(points)) == 10 and all(point in space for point in points)


@pytest.mark.gate
def test_the_guided_search_beats_the_random_one_on_a_smooth_landscape(space):
    def best_found(search, seed):
        goal, history = space.draw(random.Random(100 + seed)), {}

        def cost(point):
            wanted = dict(goal.decisions)
            far = (abs(math.log2((v + 1) / (wanted.get(k, 0) + 1))) for k, v in point.decisions)
            return 1 + sum(far) / 4 + (point.algorithm != goal.algorithm)

        for _ in range(6):
            search.learn([(space, history)])
            history |= {point: cost(point) for point in search.propose(space, history, 10)}
        return min(history.values())

    guided, blind = (
        statistics.mean(best_found(search(seed), seed) for seed in range(4))
        for search in (EvolutionarySearch, RandomSearch)
    )
    assert guided < blind
