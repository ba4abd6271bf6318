"""The noise family has two more backends to test: CUDA on a GPU, and the same CUDA code on the simulator."""

import pytest

from tests.noise.backends import CUDA_ON_SIMULATOR, activate_noise_backend
from tests.support.backends import CUDA_GPU, FUSED, REFERENCE

ALL_FUSED = [*FUSED, CUDA_ON_SIMULATOR, CUDA_GPU]


@pytest.fixture(params=[REFERENCE, *ALL_FUSED])
def backend(request, poisoned_allocations):
    with activate_noise_backend(request.param):
        yield request.param


@pytest.fixture(params=ALL_FUSED)
def fused_backend(request, poisoned_allocations):
    with activate_noise_backend(request.param):
        yield request.param
