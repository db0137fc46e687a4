import pytest

from tests.support.builtin import BuiltinServer


@pytest.fixture(scope="session")
def server():
    """Shared, to import each library once. Every test loads its own models under its own ids."""
    with BuiltinServer() as started:
        yield started
