"""The GPU cases of `fastdenoise bench`, with wall time and device time apart, beside the simulator's estimates.

Every case compiles at once, in a process of its own, and is then timed alone. The file is rewritten after each case.

    python -m benchmarks.gpu.bench RESULTS.json [NAME_FILTER]
"""

import collections
import functools
import json
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from threading import Barrier, Lock
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.estimates import ESTIMATES_PATH, get_case_name, list_gpu_cases
from fastdenoise.bench.case import Step
from fastdenoise.bench.measure import measure_case
from fastdenoise.environment import describe_machine

DEVICE = torch.device("cuda")
SECONDS_PER_CASE = 0.3
PROFILED_CALL_COUNT = 5
Row = dict[str, Any]


def measure_kernels(step: Step) -> dict[str, float]:
    """The device time of each kernel in one call, in µs. It leaves out the gaps between kernels."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(PROFILED_CALL_COUNT):
            step()
        torch.cuda.synchronize()
    times: dict[str, float] = collections.defaultdict(float)
    for event in profile.events() or ():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name[:40]] += event.device_time / PROFILED_CALL_COUNT
    return times


def run_case(index: int, compiled: Barrier, gpu: Lock) -> Row:
    torch.manual_seed(0)
    case = list_gpu_cases(DEVICE)[index]
    try:
        workload = case.build()
        steps = {"ours": workload.ours, **workload.baselines, **workload.peers}
        for step in steps.values():
            step()
            torch.cuda.empty_cache()
        with gpu:  # the float64 check needs much of the memory
            workload.check()
            torch.cuda.empty_cache()
    finally:
        compiled.wait()
    with gpu:
        result = measure_case(case, workload, DEVICE, SECONDS_PER_CASE, memory=False)
        # The profiler slows later launches down, so it comes after the wall time.
        kernels = {name: measure_kernels(step) for name, step in steps.items()}
        kernels["copy"] = measure_kernels(
            functools.partial(Tensor.copy_, *torch.ones(2, workload.traffic_bytes // 8, device=DEVICE))
        )
        torch.cuda.empty_cache()
    return {
        "case": get_case_name(case),
        "wall_us": {name: timing.median_ms * 1e3 for name, timing in result.timings.items()},
        "device_us": {name: sum(times.values()) for name, times in kernels.items()},
        "kernels_us": kernels["ours"],
    }


def compute_speedup(row: Row, clock: str) -> float:
    return min(row[clock]["eager"], row[clock]["compiled"]) / row[clock]["ours"]


def format_row(row: Row) -> str:
    lines = [row["case"] + (f" (estimate {row['estimate_us']:.0f} µs)" if row["estimate_us"] else "")]
    for clock in "wall_us", "device_us":
        times = ", ".join(f"{name} {time:.0f}" for name, time in row[clock].items())
        lines.append(f"    {clock}: {times}; speed-up {compute_speedup(row, clock):.2f}")
    return "\n".join([*lines, "    " + ", ".join(f"{name} {time:.1f}" for name, time in row["kernels_us"].items())])


def main(output: Path, name_filter: str = "") -> None:
    names = {
        index: name for index, name in enumerate(map(get_case_name, list_gpu_cases(DEVICE))) if name_filter in name
    }
    estimates, rows, failure_count = json.loads(ESTIMATES_PATH.read_text()), [], 0
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._inductor.compile_fx", "fastdenoise.functional"])
    with context.Manager() as manager, ProcessPoolExecutor(len(names), context) as pool:
        compiled, gpu = manager.Barrier(len(names)), manager.Lock()
        futures = {pool.submit(run_case, index, compiled, gpu): name for index, name in names.items()}
        for future in as_completed(futures):
            if future.exception():
                failure_count += 1
                print(f"{futures[future]}: {future.exception()!r}")
                continue
            rows.append(future.result() | {"estimate_us": estimates.get(futures[future])})
            print(format_row(rows[-1]))
            output.write_text(json.dumps({"machine": describe_machine(), "results": rows}, indent=1))
    for clock in ("wall_us", "device_us") if rows else ():
        mean = statistics.geometric_mean(compute_speedup(row, clock) for row in rows)
        print(f"{clock}: geometric mean speed-up {mean:.2f} over {len(rows)} cases")
    sys.exit(bool(failure_count))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
