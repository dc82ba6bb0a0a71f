import os
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA card"))


@pytest.fixture(scope="session")
def real_data():
    """The folder of public datasets that FEATSTORE_TEST_DATA names."""
    folder = os.environ.get("FEATSTORE_TEST_DATA", "")
    if not folder or not Path(folder).is_dir():
        pytest.skip("FEATSTORE_TEST_DATA does not name a folder of real data")
    return Path(folder).resolve()
