"""What the tests and the benchmarks share."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    """The folder of third-party audio and labels: $DCASEFAST_DATA, or ../shared/data."""
    folder = Path(os.environ.get("DCASEFAST_DATA", Path(__file__).parents[1] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs real data: set DCASEFAST_DATA")
    return folder
