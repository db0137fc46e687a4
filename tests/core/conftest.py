import pytest

from tests.support.records import Records


@pytest.fixture
def records():
    return Records()
