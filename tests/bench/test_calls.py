"""Each case of the `calls` suite runs at toy size. Its figures mean nothing there."""

import pytest

from bench import environments
from bench.calls import areas
from bench.calls._cases import OURS, cases_of, time_case
from bench.harness import Run

pytestmark = pytest.mark.slow

TOY = 0.001
CASES = [(area, case) for area in areas() for case in cases_of(area)]


@pytest.mark.parametrize(("area", "case"), CASES, ids=[case.name for _, case in CASES])
def test_a_case_times_us_and_a_rival_at_each_size(area, case):
    if case.environment is None:
        timed = time_case(area, case.name, TOY)
    elif environments.folder(case.environment).exists():
        timed = Run().measure(
            time_case, peer=case.environment, area=area, name=case.name, scale=TOY
        )
    else:
        pytest.skip(f"needs python -m bench.environments {case.environment}")
    assert len(timed) == len(case.sizes) == 2
    for _, seconds in timed:
        assert seconds.pop(OURS) > 0
        assert min(seconds.values()) > 0
