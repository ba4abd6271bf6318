"""Activation checkpointing recomputes on the backend of the original forward."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastdenoise.functional as FD
from fastdenoise import SwitchNorm2d, use_backend
from tests.support.backends import DEVICES

pytestmark = [pytest.mark.parametrize("use_reentrant", [True, False]), pytest.mark.parametrize("device", DEVICES)]


def request_backend(name):
    return use_backend(name) if name else contextlib.nullcontext()


def run_forward(device, use_reentrant, inner_backend=None):
    """The gradient of `weight` equals the output, if the recomputation draws the same noise."""

    def multiply_noise(weight):
        noise = FD.gaussian_noise(layer(x), 0.5)
        with request_backend(inner_backend):
            return weight * FD.gaussian_noise(noise, 0.5)

    x, layer = torch.rand(2, 3, 8, 8, device=device), SwitchNorm2d(3, device=device)
    weight = torch.ones_like(x, requires_grad=True)
    return weight, checkpoint(multiply_noise, weight, use_reentrant=use_reentrant)


def check_backward(weight, output):
    output.sum().backward()
    assert_close(weight.grad, output.detach())


@pytest.mark.parametrize(
    ("in_forward", "in_backward"), [("reference", None), (None, "reference"), ("reference", "reference")]
)
def test_requests_around_forward_and_backward(device, use_reentrant, in_forward, in_backward):
    with request_backend(in_forward):
        weight, output = run_forward(device, use_reentrant)
    with request_backend(in_backward):
        check_backward(weight, output)


def test_a_request_inside_the_checkpointed_function(device, use_reentrant):
    check_backward(*run_forward(device, use_reentrant, "reference"))


@pytest.mark.private_torch_api
def test_two_forwards_on_different_backends(device, use_reentrant):
    with use_backend("reference"):
        first = run_forward(device, use_reentrant)
    second = run_forward(device, use_reentrant)
    check_backward(*first)
    check_backward(*second)


def test_a_request_of_another_thread_has_no_effect_on_the_cpu(device, use_reentrant):
    with use_backend("reference"), ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: check_backward(*run_forward("cpu", use_reentrant))).result()
