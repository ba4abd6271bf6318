"""Checks one case, then times it."""

import importlib
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from fastdenoise._torch_internals import get_compiler_error_type
from fastdenoise.backends import backend_for
from fastdenoise.bench.case import Case, Step, Workload
from fastdenoise.bench.timer import Timing, time_interleaved


@dataclass(frozen=True)
class Result:
    op: str
    case: str
    backend: str
    timings: dict[str, Timing]
    """Of "ours", each baseline, each peer and "copy", the memory floor."""
    speedup: float
    """The fastest baseline's time over ours."""
    gigabytes_per_second: float
    saved_bytes: dict[str, int]
    """What each step keeps for backward."""


def list_family_cases(family: str, device: torch.device) -> list[Case]:
    cases: list[Case] = importlib.import_module(f"fastdenoise.bench.{family}").list_cases(device)
    return cases


def measure_saved_bytes(step: Step) -> int:
    storages = {}

    def record_storage(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        step()
    return sum(storages.values())


def prepare_case(case: Case, check: bool = True) -> Workload:
    """Builds the case, checks our result, and compiles whatever needs it."""
    torch.compiler.reset()  # or later shapes would get slower, dynamic-shape code
    torch.manual_seed(0)
    workload = case.build()
    if check:
        workload.check()
    try:
        workload.baselines["compiled"]()
    except get_compiler_error_type() as error:  # as on a machine with a wheel and no C++ compiler
        warnings.warn(f"torch.compile failed, so it is left out: {str(error).strip().splitlines()[0]}", stacklevel=1)
        del workload.baselines["compiled"]
    for step in (workload.ours, *workload.baselines.values(), *workload.peers.values()):
        step()
    return workload


def measure_case(case: Case, workload: Workload, device: torch.device, seconds: float, memory: bool = True) -> Result:
    steps = {"ours": workload.ours, **workload.baselines, **workload.peers}
    source = torch.ones(max(1, workload.traffic_bytes // 8), device=device)
    target = torch.zeros_like(source)
    timings = time_interleaved({**steps, "copy": lambda: target.copy_(source)}, device, seconds)
    ours_ms = timings["ours"].median_ms
    return Result(
        op=case.op,
        case=case.name,
        backend=backend_for(source, case.op),
        timings=timings,
        speedup=min(timings[name].median_ms for name in workload.baselines) / ours_ms,
        gigabytes_per_second=workload.traffic_bytes / ours_ms / 1e6,
        saved_bytes={name: measure_saved_bytes(step) for name, step in steps.items() if memory},
    )
