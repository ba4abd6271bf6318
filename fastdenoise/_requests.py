"""Tracks which backend each thread has requested, also for the forward code that checkpointing runs in backward."""

import collections
import contextlib
import dataclasses
import math
import os
import threading
from collections.abc import Iterator

from torch.compiler import is_dynamo_compiling

from fastdenoise._torch_internals import is_inside_checkpoint, node_numbers

BACKENDS = ("reference", "cpu", "triton", "cuda")
_MAX_RECORDED_SCOPES = 4096


def _validate_backend(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {BACKENDS}, got {name!r}")
    return name


class _Request(threading.local):
    # A ContextVar would break torch.compile(fullgraph=True).
    def __init__(self) -> None:
        name = os.environ.get("FASTDENOISE_BACKEND")
        self.default = self.backend = _validate_backend(name, "FASTDENOISE_BACKEND") if name else None
        self.node_number: int | None = None  # of the node whose backward made the request


@dataclasses.dataclass(eq=False)
class _Scope:
    """One `use_backend` block, and the autograd nodes that were created in it."""

    backend: str
    thread: threading.Thread
    first_node_number: int
    end_node_number: float = math.inf


_request = _Request()
_scopes: collections.deque[_Scope] = collections.deque(maxlen=_MAX_RECORDED_SCOPES)


@contextlib.contextmanager
def _record_scope(backend: str) -> Iterator[None]:
    previous, _request.node_number = _request.node_number, node_numbers.get_executing()
    scope = _Scope(backend, threading.current_thread(), node_numbers.get_next())
    # A recomputation enters a block inside the checkpointed function again, so that needs no record.
    if _request.node_number is None and not is_inside_checkpoint():
        _scopes.append(scope)
    try:
        yield
    finally:
        _request.node_number, scope.end_node_number = previous, node_numbers.get_next()
        if scope.end_node_number == scope.first_node_number:
            with contextlib.suppress(ValueError):
                _scopes.remove(scope)


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """A context manager that runs this thread's ops on one backend.

    Backward uses the backend of its forward, and so does the recomputation of activation checkpointing.

    Args:
        name: "reference", "cpu", "triton" or "cuda".

    Raises:
        ValueError: if `name` is unknown.
        RuntimeError: from an op in the block, if the backend cannot run it.
    """
    previous, _request.backend = _request.backend, _validate_backend(name, "backend")
    try:
        with contextlib.nullcontext() if is_dynamo_compiling() else _record_scope(name):
            yield
    finally:
        _request.backend = previous


def get_requested_backend() -> str | None:
    if is_dynamo_compiling() or not _scopes:
        return _request.backend
    node_number = node_numbers.get_executing()
    if node_number is None:
        node_numbers.count_forward_call()
    if node_number is None or node_number == _request.node_number:
        return _request.backend
    thread = threading.current_thread()
    # Autograd's device threads, which Python did not start, run the nodes of every other thread.
    is_device_thread = thread.name.startswith("Dummy-")
    for scope in reversed(_scopes.copy()):
        if scope.first_node_number <= node_number < scope.end_node_number and (
            is_device_thread or scope.thread is thread
        ):
            return scope.backend
    return _request.default
