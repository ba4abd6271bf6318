import collections
import os
import random
import re

import hypothesis
import pytest
import torch

from tests.ptx_simulator import activation

# Triton reads this once, when a kernel is defined, so one process has a GPU, the simulator or the interpreter.
if activation.get_unavailability_reason() is None:
    activation.activate()
elif not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# These come later, because under FASTDENOISE_PRIVATE_TORCH_API=0 they import Triton.
from fastdenoise._torch_internals import USES_PRIVATE_NAMES
from tests.support import poison
from tests.support.backends import CPU, FUSED, REFERENCE, USES_SIMULATOR, activated

KERNEL_DIRECTORIES = "norm", "ohem", "noise", "conv", "safety", "runtime"
# Each of these compiles Triton kernels for 10 s or more, for code paths that quicker tests also run.
SLOW_ON_SIMULATOR = re.compile(
    r"test_signal_dependent_noise\[simulator-(?!seed0-\w+-contiguous-c)"
    r"|test_planes_that_take_turns\w*\[simulator-"
    r"|noise/test_layouts.py::test_any_shape_strides_and_dtype\[simulator"
)
MIN_SIMULATOR_CASE_COUNT = 2
poison.cover_our_allocators()

# A pool of compilers takes longer to start and stop than these small graphs take to compile.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_report_header():
    return f"PTX simulator: {'on' if USES_SIMULATOR else 'off, because ' + activation.get_unavailability_reason()}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    simulator_cases = collections.defaultdict(list)
    for item in items:
        test_name, _, case_name = item.nodeid.partition("[")
        if SLOW_ON_SIMULATOR.search(item.nodeid):
            item.add_marker(pytest.mark.slow)
        elif "simulator" in case_name and "cuda-simulator" not in case_name:
            simulator_cases[test_name].append(item)
    # Nearly every case compiles a Triton kernel of its own, so the default run takes a fixed quarter of each test's.
    for test_name, cases in simulator_cases.items():
        random.Random(test_name).shuffle(cases)
        for item in cases[max(len(cases) // 4, MIN_SIMULATOR_CASE_COUNT) :]:
            item.add_marker(pytest.mark.exhaustive)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("private_torch_api") and not USES_PRIVATE_NAMES:
        pytest.skip("needs torch's private names")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def poisoned_allocations():
    with poison.active():
        yield


@pytest.fixture(autouse=True)
def poisoned_in_the_kernels_tests(request):
    if request.path.parent.name in KERNEL_DIRECTORIES:
        request.getfixturevalue("poisoned_allocations")


@pytest.fixture
def restored_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=[REFERENCE, *FUSED])
def backend(request, poisoned_allocations):
    """Runs the test on every backend. Put tensors on `backend.device`."""
    with activated(request.param):
        yield request.param


@pytest.fixture(params=FUSED)
def fused_backend(request, poisoned_allocations):
    with activated(request.param):
        yield request.param


@pytest.fixture(params=CPU)
def instruction_set(request, poisoned_allocations):
    """Runs the test on each build of the C++ kernels."""
    with activated(request.param):
        yield
