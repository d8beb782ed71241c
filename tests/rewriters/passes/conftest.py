"""A test in `test_<pass>.py` fails unless that pass fired in it.

One that reads the pass's reasons through `declined` may show a refusal instead. One is marked
`may_not_fire` if its point is that the pass finds nothing to do, or if it counts for itself.
"""

import pytest

from graphwright_rewriters.pipeline.catalog import all_passes
from tests.support.graphs import OBSERVED


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    OBSERVED.clear()
    outcome = yield
    subject = item.path.stem.removeprefix("test_")
    wanted = {subject} & all_passes().keys() or all_passes().keys()
    if not item.get_closest_marker("may_not_fire"):
        assert not OBSERVED.isdisjoint(wanted), f"Nothing shows that {subject} fired."
    return outcome
