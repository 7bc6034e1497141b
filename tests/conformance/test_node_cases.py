"""Every node case passes, or is listed as refused or as unmatchable and still is.

After adding an operator, rewrite the list with `python -m tests.conformance.update`.
"""

import zlib
from contextlib import suppress

import pytest

import tensorkiln as tk
from tests.conformance.cases import (
    WrongValues,
    case_names,
    check_case,
    is_refusal_by_name,
    known_refusals,
    load_case,
)
from tests.conformance.unmatchable import is_drawn, why_unmatchable

pytestmark = pytest.mark.conformance

REFUSED = known_refusals()
SAMPLE_ONE_IN = 12
LEAST_PASSING = 2000


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        wants_all = metafunc.config.getoption("conformance") or metafunc.config.getoption("full")
        one_in = 1 if wants_all else SAMPLE_ONE_IN
        names = [name for name in case_names() if zlib.crc32(name.encode()) % one_in == 0]
        metafunc.parametrize("name", names)


def test_node_case(name, target):
    case = load_case(name)
    if name in REFUSED:
        with pytest.raises(tk.TensorkilnError) as refusal:
            check_case(case, target)
        assert is_refusal_by_name(refusal.value, case), refusal.value
    elif why_unmatchable(name):
        with suppress(WrongValues) if is_drawn(name) else pytest.raises(WrongValues):
            check_case(case, target)
    else:
        check_case(case, target)


def test_the_lists_name_real_cases_and_leave_enough_to_pass():
    assert REFUSED.issubset(case_names())
    passing = [name for name in case_names() if name not in REFUSED and not why_unmatchable(name)]
    assert len(passing) >= LEAST_PASSING
