import numpy as np
import pytest


@pytest.fixture(autouse=True)
def quiet_interpreter():
    """The Triton interpreter computes masked-off lanes with numpy, which warns about their values."""
    with np.errstate(all="ignore"):
        yield
