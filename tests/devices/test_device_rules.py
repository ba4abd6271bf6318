"""The stand-in device's self-check. On "cuda", the same tests show that its rules are CUDA's."""

import pytest
import torch
import torch.nn.functional as F

from fastdenoise.devices import resolve_device, use_full_precision


@pytest.mark.parametrize(
    "operation",
    [
        pytest.param(lambda on_device, on_cpu: on_device + on_cpu, id="add"),
        pytest.param(lambda on_device, on_cpu: on_cpu.mul_(on_device), id="in-place"),
        pytest.param(lambda on_device, on_cpu: on_cpu.sum().add_(on_device.sum()), id="in-place-scalar"),
        pytest.param(lambda on_device, on_cpu: torch.cat([on_device, on_cpu]), id="cat"),
        pytest.param(lambda on_device, on_cpu: on_device @ on_cpu, id="matmul"),
        pytest.param(lambda on_device, on_cpu: F.conv2d(on_device[None], on_cpu[None, None]), id="conv2d"),
        pytest.param(lambda on_device, on_cpu: on_device.gather(0, on_cpu.long()), id="gather"),
        pytest.param(lambda on_device, on_cpu: on_cpu[on_device.long()], id="device-index"),
    ],
)
def test_a_mixed_device_operation_is_rejected(device, operation):
    with pytest.raises(RuntimeError, match=r"same device|should be the same"):
        operation(torch.ones(2, 2, device=device), torch.ones(2, 2))


def test_numpy_and_cpu_generators_are_rejected(device):
    with pytest.raises(TypeError, match="to numpy"):
        torch.ones(2, device=device).numpy()
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.randn(2, device=device, generator=torch.Generator())


def test_cpu_scalars_and_cpu_indices_are_accepted(device):
    result = (torch.arange(4.0, device=device) * torch.tensor(2.0))[torch.tensor([3, 1])]
    assert (result.device.type, result.tolist()) == (device, [6, 2])


def test_the_device_has_its_own_generator(device):
    cpu_state = torch.get_rng_state()
    assert not torch.equal(torch.rand(8, device=device), torch.rand(8, device=device))
    assert torch.equal(torch.get_rng_state(), cpu_state)


def test_the_device_is_the_default(device):
    assert resolve_device().type == device
    with pytest.raises(ValueError, match="sees no device"):
        resolve_device(f"{device}:{torch.accelerator.device_count()}")


def test_convolutions_use_tf32_except_in_full_precision(device):
    if device == "cuda" and (torch.version.hip or torch.cuda.get_device_capability() < (8, 0)):
        pytest.skip("this GPU has no TF32")
    images, weight = (
        torch.randn(shape).contiguous(memory_format=torch.channels_last) for shape in ((8, 64, 32, 32), (64, 64, 3, 3))
    )
    expected = F.conv2d(images.double(), weight.double())

    def measure_relative_error():
        return (F.conv2d(images.to(device), weight.to(device)).cpu() - expected).norm() / expected.norm()

    with use_full_precision(torch.device(device)):
        assert measure_relative_error() < 1e-5
    assert 1e-4 < measure_relative_error() < 1e-3
