import re
from pathlib import Path

import pytest

from tests.devices.conftest import USES_STAND_IN
from tests.support.processes import run_python
from tests.support.stand_in_device import NAME

MODULES = sorted(set(Path(__file__).parent.glob("test_*.py")) - {Path(__file__)})


@pytest.mark.skipif(USES_STAND_IN, reason="this is the stand-in device's process")
def test_the_host_code_runs_on_the_stand_in_device():
    arguments = "-m", "pytest", "-v", "-p", "no:cacheprovider", "-k", NAME, *MODULES
    output = run_python(*arguments, FASTDENOISE_TEST_STAND_IN="1", PYTEST_ADDOPTS="").stdout
    assert set(re.findall(r"(test_\w+\.py)::.* PASSED", output)) == {module.name for module in MODULES}
