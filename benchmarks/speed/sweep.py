"""Times cases that nobody chose against the faster of eager and compiled PyTorch, and lists them worst first.

python -m benchmarks.speed.sweep --seed 1 [--cases 300] [--only NUMBER]... [--json FILE]
"""

import json
import math
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from benchmarks.speed.sweep_cases import LARGE_ELEMENT_COUNT, SampledCase, sample_case
from benchmarks.speed.sweep_report import Row, print_report
from fastdenoise import _native
from fastdenoise.bench.case import Workload, WrongResultError
from fastdenoise.bench.measure import measure_case, prepare_case


def _is_usual(sampled: SampledCase) -> bool:
    return math.prod(sampled.call.shape) <= LARGE_ELEMENT_COUNT


def _prepare_workload(sampled: SampledCase, check: bool) -> Workload:
    torch.set_num_threads(sampled.threads)
    workload = prepare_case(sampled.case, check)
    workload.peers.clear()
    return workload


def check_and_compile(seed: int, number: int) -> str | None:
    """Fills torch.compile's cache on disk. Returns what was wrong, if anything."""
    sampled = sample_case(seed, number)
    try:
        _prepare_workload(sampled, check=True)
    except WrongResultError as error:
        return f"case {number}, {sampled.case.op} {sampled.case.name}: {error}"
    return None


def time_case(seed: int, seconds: float, number: int) -> Row:
    sampled = sample_case(seed, number)
    result = measure_case(
        sampled.case, _prepare_workload(sampled, check=False), sampled.call.device, seconds, memory=False
    )
    return Row(
        number=number,
        family=sampled.family,
        op=result.op,
        case=result.case,
        interface=sampled.call.interface,
        input_bytes=sampled.input_bytes,
        threads=sampled.threads,
        instruction_set=_native.get_instruction_set(),
        ms={name: timing.median_ms for name, timing in result.timings.items()},
        speedup=result.speedup,
    )


def _map_over_instruction_sets(
    task: Callable[[int], Any], cases: dict[int, SampledCase], workers: int
) -> Iterator[Any]:
    """torch reads its instruction set once, as it starts, and our kernels follow it."""
    groups = {"": list(cases)}
    if _native.list_instruction_sets()[-1] == "avx512":
        groups = {isa: [n for n in cases if cases[n].uses_avx512 == (isa == "avx512")] for isa in ("avx2", "avx512")}
    for isa, numbers in groups.items():
        os.environ.update({"ATEN_CPU_CAPABILITY": isa} if isa else {})
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            yield from pool.map(task, numbers)


def main(
    seed: int = 0,
    cases: int = 300,
    only: Annotated[list[int] | None, typer.Option(help="Run only the case with this number.")] = None,
    seconds: Annotated[float, typer.Option(help="The least time spent measuring each case.")] = 0.3,
    output: Annotated[Path | None, typer.Option("--json", help="Also write the results here.")] = None,
) -> None:
    sampled = {number: sample_case(seed, number) for number in only or range(cases)}
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    # The largest cases have no room for a float64 oracle, nor for each other.
    usual = {number: case for number, case in sampled.items() if _is_usual(case)}
    checked = _map_over_instruction_sets(partial(check_and_compile, seed), usual, os.cpu_count() or 1)
    if faults := [fault for fault in checked if fault]:
        raise SystemExit("\n".join(faults))
    rows = []
    for row in _map_over_instruction_sets(partial(time_case, seed, seconds), sampled, workers=1):
        rows.append(row)
        if output:
            output.write_text(json.dumps(rows, indent=1))
    print_report(rows)


if __name__ == "__main__":
    typer.run(main)
