import pytest

from tests.ptx_simulator import activation
from tests.support.backends import USES_SIMULATOR

# These modules import Triton, which may be absent.
collect_ignore_glob = [] if USES_SIMULATOR else ["test_*.py"]


@pytest.fixture
def driver():
    return activation.load_driver()
