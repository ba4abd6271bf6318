"""These tests run on "cuda", or on the stand-in device in the process that test_stand_in_process.py starts."""

import os

import pytest

from fastdenoise import devices
from tests.recipes.conftest import one_thread as one_thread
from tests.support import stand_in_device

USES_STAND_IN = os.environ.get("FASTDENOISE_TEST_STAND_IN") == "1"
if USES_STAND_IN:
    stand_in_device.register_device()


@pytest.fixture(params=[stand_in_device.NAME if USES_STAND_IN else pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """The type of the default accelerator."""
    if USES_STAND_IN:
        monkeypatch.setattr(devices, "has_native_bfloat16", lambda device: device.type == stand_in_device.NAME)
    return request.param
