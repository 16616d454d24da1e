import pytest

from tests.bench.tiny import Tiny


@pytest.fixture
def tiny(tmp_path):
    return Tiny(tmp_path)
