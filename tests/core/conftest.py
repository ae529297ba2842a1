import pytest

from .support import Rig


@pytest.fixture
def rig():
    return Rig()
