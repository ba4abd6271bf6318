"""Starts calls on several threads at the same moment. As a program, makes a fresh process's first calls that way."""

import sys
import threading
from concurrent.futures import Future

import torch

from tests.safety.calls import CALLS

THREADS = 4
TIMEOUT_SECONDS = 120


def race(function):
    """function(index) of each thread. They are daemons, so that one that hangs fails its test and no more."""
    start, outcomes = threading.Barrier(THREADS), [Future() for _ in range(THREADS)]

    def run(index):
        try:
            start.wait()
            outcomes[index].set_result(function(index))
        except Exception as error:
            outcomes[index].set_exception(error)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)  # so that threads also take turns within the Python around a kernel
    try:
        for index in range(THREADS):
            threading.Thread(target=run, args=[index], daemon=True).start()
        return [outcome.result(TIMEOUT_SECONDS) for outcome in outcomes]
    finally:
        sys.setswitchinterval(interval)


if __name__ == "__main__":
    torch.set_num_threads(2)
    torch.save({name: race(call) for name, call in CALLS.items()}, sys.argv[1])
