import itertools

import numpy as np
import pytest

from tensorkiln.tuning.pbqp import Pbqp, solve


def random_problem(seed, count, pairs, forbidden=0.0, most_options=3):
    rng, problem = np.random.default_rng(seed), Pbqp()
    for _ in range(count):
        problem.add_variable(rng.random(rng.integers(1, most_options + 1)))
    for a, b in pairs:
        costs = rng.random((len(problem.costs[a]), len(problem.costs[b])))
        problem.add_edge(a, b, np.where(rng.random(costs.shape) < forbidden, np.inf, costs))
    return problem


def brute_force(problem):
    ranges = (range(len(costs)) for costs in problem.costs.values())
    return min(map(problem.cost_of, itertools.product(*ranges)))


def random_pairs(seed, count, density):
    rng = np.random.default_rng(seed)
    return [pair for pair in itertools.combinations(range(count), 2) if rng.random() < density]


@pytest.mark.parametrize(("density", "forbidden"), [(0.2, 0), (0.5, 0), (1, 0), (0.5, 0.15)])
def test_it_finds_what_brute_force_does(density, forbidden):
    for seed in range(40):
        problem = random_problem(seed, 8, random_pairs(seed, 8, density), forbidden)
        solution = solve(problem, seconds=60)
        assert solution.is_optimal
        assert solution.cost == problem.cost_of(solution.options)
        assert solution.cost == pytest.approx(brute_force(problem)), seed


def test_a_cost_adds_up_each_variable_and_each_edge_once():
    problem = Pbqp()
    a, b = problem.add_variable([1, 2]), problem.add_variable([10, 20, 30])
    problem.add_edge(a, b, np.array([[100, 200, 300], [400, 500, 600]]))
    problem.add_edge(b, a, np.full((3, 2), 1000))
    assert problem.cost_of([1, 2]) == 1632


def residual_pairs(count):
    return [*itertools.pairwise(range(count)), *((a, a + 3) for a in range(0, count - 3, 3))]


def test_residual_networks_need_no_search():
    small = random_problem(0, 10, residual_pairs(10))
    assert solve(small, seconds=0).cost == pytest.approx(brute_force(small))
    assert solve(random_problem(0, 3000, residual_pairs(3000)), seconds=0).is_optimal


def test_out_of_time_it_says_so_and_is_no_worse_than_its_start():
    problem = random_problem(1, 12, random_pairs(1, 12, 1), most_options=4)
    best, hurried = solve(problem, seconds=60), solve(problem, seconds=0)
    assert best.is_optimal and not hurried.is_optimal
    assert hurried.cost > best.cost
    assert solve(problem, seconds=0, start=best.options).cost == best.cost


def test_a_problem_too_large_to_search_gets_an_answer():
    problem = random_problem(0, 150, random_pairs(0, 150, 0.3), most_options=6)
    solution = solve(problem, seconds=0.05)
    assert not solution.is_optimal
    assert solution.cost == problem.cost_of(solution.options) < problem.cost_of([0] * 150)
