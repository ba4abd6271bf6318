"""The Philox stream: its published values, and which element gets which word."""

import ctypes
import itertools
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from fastdenoise import _native
from fastdenoise.noise import bernoulli_noise, gaussian_noise, keys
from tests.noise.backends import on_cpu_kernels, simulate_cuda_kernels
from tests.noise.samplers import SAMPLERS, agrees

# Philox4x32-10 in Random123's kat_vectors: counter, key, result.
KNOWN_ANSWERS = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


@pytest.fixture(scope="module", params=_native.list_instruction_sets())
def probes(request, tmp_path_factory):
    """The functions of probes.cpp, compiled for one instruction set. Undefined behavior in them is a trap."""
    source, include_directory = Path(__file__).with_name("probes.cpp"), Path(__file__).parents[2] / "csrc"
    if not (shutil.which("c++") and include_directory.is_dir()):
        pytest.skip("needs c++ and the C++ sources")
    path = tmp_path_factory.mktemp("probes") / "probes.so"
    flags = ["-std=c++20", "-O1", "-fno-math-errno", "-shared", "-fPIC", "-w", f"-I{include_directory}"]
    flags += ["-fsanitize=undefined,float-cast-overflow", "-fsanitize-undefined-trap-on-error"]
    flags += {"baseline": [], "avx2": ["-march=x86-64-v3"], "avx512": ["-march=x86-64-v4"]}[request.param]
    subprocess.run(["c++", *flags, source, "-o", path], check=True)
    library = ctypes.CDLL(path)
    library.compute_philox_block.argtypes = [*[ctypes.c_uint64] * 2, *[ctypes.c_uint32] * 2, ctypes.c_void_p]
    library.transform_words.argtypes = [*[ctypes.c_uint32] * 2, *[ctypes.c_float] * 2, ctypes.c_void_p]
    return library


def philox(counter, key):
    (a, b, c, d), (low, high), mask = counter, key, 2**32 - 1
    for _ in range(10):
        first, second = 0xD2511F53 * a, 0xCD9E8D57 * c
        a, b, c, d = (second >> 32) ^ b ^ low, second & mask, (first >> 32) ^ d ^ high, first & mask
        low, high = (low + 0x9E3779B9) & mask, (high + 0xBB67AE85) & mask
    return a, b, c, d


class FakeCudaGenerator:
    def __init__(self, seed, offset):
        self.seed, self.offset = seed, offset

    def initial_seed(self):
        return self.seed

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        self.offset = offset


class FakeAtomicCudaGenerator(FakeCudaGenerator):
    def philox_state(self, increment):
        self.offset += increment
        return torch.tensor([[self.seed - 2**64], [self.offset - increment], [0]]).unbind()


@pytest.mark.parametrize(
    ("kind", "thread_count", "is_drawn"),
    [(FakeCudaGenerator, 1, True), (FakeCudaGenerator, 2, False), (FakeAtomicCudaGenerator, 2, True)],
)
def test_a_gpu_key_is_computed_on_the_host_where_that_is_atomic(kind, thread_count, is_drawn):
    pytest.importorskip("fastdenoise._native.launch_baseline")
    seed, offset = 2**63 + 11, 2**35 + 8
    generator = kind(seed, offset)
    with (
        mock.patch("torch.cuda.is_current_stream_capturing", return_value=False),
        mock.patch("threading.active_count", return_value=thread_count),
        mock.patch.object(keys, "_matches_randint", return_value=True),
    ):
        key = keys._draw_on_host(torch.device("cuda", 0), generator)
    high, low, _, _ = philox((*divmod(offset // 4, 2**32)[::-1], 0, 0), divmod(seed, 2**32)[::-1])
    assert key == ((high << 32 | low) % (2**63 - 1) if is_drawn else None)
    assert generator.offset == offset + 4 * is_drawn


def expected_normals(first_quad, quads, seed, draw=0):
    counters = [(*divmod(first_quad + i, 2**32)[::-1], 0, draw) for i in range(quads)]
    words = np.array([philox(counter, divmod(seed, 2**32)[::-1]) for counter in counters]).reshape(-1, 2)
    radius = np.sqrt(-2 * np.log((words[:, 0] // 2 + 0.5) / 2**31)) * (-1) ** (words[:, 0] % 2)
    angle = words[:, 1].astype(np.int32) * np.pi / 2**32
    return torch.from_numpy(np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1)).flatten()


@pytest.mark.parametrize(("counter", "key", "answer"), KNOWN_ANSWERS)
def test_philox_gives_the_published_answers(probes, counter, key, answer):
    words = (ctypes.c_uint32 * 4)()
    probes.compute_philox_block(key[0] + (key[1] << 32), counter[0] + (counter[1] << 32), *counter[2:], words)
    assert tuple(words) == answer == philox(counter, key)


@pytest.mark.parametrize("seed", [0, 2**64 - 1, 0x299F31D0A4093822])
def test_normals_come_from_the_documented_counters(fused_backend, seed):
    x = torch.zeros(1000, dtype=torch.float64, device=fused_backend.device)
    expected = torch.stack([expected_normals(0, 250, seed, draw) for draw in range(2)])
    assert agrees(gaussian_noise(x, 1.0, seed=seed, draws=2), expected, 1e-13)


def test_the_mask_follows_the_same_words(fused_backend):
    _, kept = bernoulli_noise(torch.ones(3, 2, 2, device=fused_backend.device), 0.7, seed=0, return_mask=True)
    assert kept.flatten().tolist() == [word / 2**32 > 0.7 for word in KNOWN_ANSWERS[0][2]]


def test_extreme_words_give_finite_numbers(probes):
    extremes = [0, 1, 2, 2**31 - 1, 2**31, 2**32 - 2, 2**32 - 1]
    for *words, shape, rate in itertools.product(extremes, extremes, [-1, 0, 1], [0, 1e-30, 9.99, 10, 1e9, 1e33]):
        results = torch.full((5,), torch.nan)
        probes.transform_words(*words, shape, rate, results.data_ptr())
        first, second, _, count, accepted = results.tolist()
        assert results.isfinite().all()
        assert first**2 + second**2 < 6.7**2
        assert not accepted or (count >= 0 and abs(count - rate) <= 10 * rate**0.5 + 1e-6 * rate)


@pytest.mark.parametrize("name", SAMPLERS)
def test_backends_share_their_random_numbers(fused_backend, name):
    x = torch.rand(3, 4, 64, 64) * 4 - 0.5
    level = torch.tensor([0.001, 0.1, 0.9]).view(3, 1, 1, 1)
    ours = SAMPLERS[name](x.to(fused_backend.device), level.to(fused_backend.device), seed=5)
    with on_cpu_kernels():
        assert agrees(ours, SAMPLERS[name](x, level, seed=5), 1e-4, flips=1e-3 if name in ("poisson", "sensor") else 0)


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_thread_count_changes_no_bit(instruction_set, restored_threads, name, layout):
    x = (torch.rand(3, 3, 67, 101) * 4).contiguous(memory_format=layout).requires_grad_()
    results = []
    for count in (1, 2, 5):
        torch.set_num_threads(count)
        y = SAMPLERS[name](x, 0.1, seed=1)
        results.append(torch.stack([y, *torch.autograd.grad(y, x, y)]))
    assert all(torch.equal(results[0], other) for other in results[1:])


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (2, 4, 4, 8)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_cuda_cuts_huge_jobs_into_pieces_that_change_nothing(name, shape, layout, poisoned_allocations):
    x, level = torch.rand(shape).contiguous(memory_format=layout), torch.rand(2, 1, 1, 1)
    results = []
    for max_reach in (2**31, 50, 1):
        with simulate_cuda_kernels(max_reach):
            results.append(SAMPLERS[name](x, level, seed=1, draws=2))
    assert all(torch.equal(results[0], other) for other in results[1:])


@pytest.mark.slow
def test_over_two_billion_elements(fused_backend):
    if fused_backend.emulated or fused_backend.instruction_set == "baseline":
        pytest.skip("too slow, and its indexing is that of the others")
    count = 2**31 + 1000
    y = gaussian_noise(torch.zeros((), dtype=torch.float16, device=fused_backend.device).expand(count), 1.0, seed=3)
    for start in (0, 2**30, 2**31 - 500, count - 1000):
        assert agrees(y[start : start + 1000], expected_normals(start // 4, 250, 3), 1e-3)
    assert not y[::4099].isnan().any()
