import pytest

from tests.chaos import run


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_short_run_fails_no_request_and_leaks_nothing():
    report = run(seconds=60, seed=0)
    assert report.clean, report
    assert report.faults.total() >= 4 and report.requests > 200
