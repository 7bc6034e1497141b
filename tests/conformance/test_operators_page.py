from scripts.operators_page import LIMITS, PAGE, page
from tensorkiln.frontend import limits


def test_the_page_is_up_to_date():
    assert PAGE.read_text() == page(), "Run `python scripts/operators_page.py`."


def test_the_page_states_every_limit_of_the_front_end():
    assert {x for name, x in vars(limits).items() if name.startswith("MAX_")} <= {*LIMITS.values()}
