import json
import subprocess
from pathlib import Path

import pytest

from tests.support import tool


@pytest.fixture(scope="session")
def stock_client():
    """Runs a script of `clients/` where the stock clients are installed, and gives its JSON."""

    def run(script, *arguments):
        argv = [tool("clients/bin/python"), Path(__file__).parent / "clients" / script, *arguments]
        done = subprocess.run(argv, capture_output=True, text=True, timeout=150)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return run
