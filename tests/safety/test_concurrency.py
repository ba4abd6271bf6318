"""Python threads and forked workers get the bits that a lone call gets, and do not hang."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from tests.safety.calls import CALLS
from tests.safety.racing import THREADS, TIMEOUT_SECONDS, race
from tests.support.processes import run_python

forks = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
needs_backward_in_a_fork = pytest.mark.skipif(torch.cuda.is_available(), reason="torch refuses it beside a GPU")


@pytest.fixture(autouse=True)
def two_threads(restored_threads):
    torch.set_num_threads(2)


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", CALLS)
def test_several_threads_in_one_op(instruction_set, name):
    found = race(CALLS[name])
    assert_same_bits(found, [CALLS[name](variant) for variant in range(THREADS)])


def test_several_threads_in_different_ops():
    calls = list(CALLS.values())

    def every_op(index):
        order = [*range(3 * index, len(calls)), *range(3 * index)]
        return {position: calls[position](index) for position in order}

    assert_same_bits(race(every_op), list(map(every_op, range(THREADS))))


def test_several_threads_in_the_first_calls_of_a_process(tmp_path):
    run_python("-m", "tests.safety.racing", tmp_path / "results.pt")
    for name, found in torch.load(tmp_path / "results.pt").items():
        assert_same_bits(found, [CALLS[name](variant) for variant in range(THREADS)])


class EveryOp(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, variant):
        return torch.get_num_threads(), {name: call(variant) for name, call in CALLS.items()}


def assert_workers_agree_with_the_parent(threads, load, **options):
    expected = [(threads, EveryOp()[variant][1]) for variant in range(2)]  # also starts the parent's thread pool
    loader = DataLoader(
        EveryOp(), None, num_workers=2, multiprocessing_context="fork", timeout=TIMEOUT_SECONDS, **options
    )
    assert_same_bits(load(loader), expected)


@forks
@needs_backward_in_a_fork
def test_workers_forked_after_the_parent_has_used_threads():
    race(CALLS["conv3x3"])
    assert_workers_agree_with_the_parent(1, list)


@forks
@needs_backward_in_a_fork
def test_forked_workers_with_two_threads_of_their_own():
    """They are forked from a new thread. From one that has used OpenMP, torch's own ops hang in such a worker."""
    with ThreadPoolExecutor(1) as pool:
        assert_workers_agree_with_the_parent(
            2, lambda loader: pool.submit(list, loader).result(), worker_init_fn=lambda _: torch.set_num_threads(2)
        )
