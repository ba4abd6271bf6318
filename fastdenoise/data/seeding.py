"""Random number streams that are a function of labels, such as a run's seed and a step."""

import contextlib
import zlib
from collections.abc import Iterator

import torch


def set_seed(device: torch.device, *labels: object) -> None:
    """Seeds torch's generators, on the CPU and on `device`, with a hash of `labels`."""
    seed = zlib.crc32(repr(labels).encode())
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        with torch.accelerator.device_index(device.index):
            torch.get_device_module(device).manual_seed(seed)


@contextlib.contextmanager
def use_seed(device: torch.device, *labels: object) -> Iterator[None]:
    """`set_seed` for a block. Restores the generators' states afterwards."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        set_seed(device, *labels)
        yield
