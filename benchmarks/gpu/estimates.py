"""The simulator's H100 estimates for the smaller GPU cases, which `gpu.bench` prints beside its measurements.

GPU_SIMULATOR_PROFILE=profile.jsonl tests/ptx_simulator/run python -m benchmarks.gpu.estimates [NAME_FILTER]
"""

import json
import os
import sys
from pathlib import Path

import torch

from fastdenoise import use_backend
from fastdenoise.bench import noise, norm, ohem
from fastdenoise.bench.case import Case

ESTIMATES_PATH = Path(__file__).with_suffix(".json")
BYTES_PER_MICROSECOND = 3.0e6
MAX_TRAFFIC_BYTES = 6 * 10**8  # larger cases take minutes each
LAUNCH_FORMAT = (
    "    {kernel:30} {blocks:6} blocks {registers:3} registers"
    "  memory {memory_us:6.1f}  issue {issue_us:6.1f}  latency {latency_us:6.1f} µs"
)


def list_gpu_cases(device: torch.device) -> list[Case]:
    return [case for family in (norm, ohem, noise) for case in family.list_gpu_cases(device)]


def get_case_name(case: Case) -> str:
    return f"{case.op} {case.name}"


def main(name_filter: str = "") -> None:
    profile_path, estimates = Path(os.environ["GPU_SIMULATOR_PROFILE"]), json.loads(ESTIMATES_PATH.read_text())
    for case in list_gpu_cases(torch.device("cpu")):
        torch.manual_seed(0)
        if name_filter not in get_case_name(case) or (workload := case.build()).traffic_bytes > MAX_TRAFFIC_BYTES:
            continue
        profile_path.write_text("")
        with use_backend("triton"):
            workload.ours()
        launches = [json.loads(line) for line in profile_path.read_text().splitlines()]
        total = estimates[get_case_name(case)] = round(sum(launch["estimate_us"] for launch in launches), 1)
        ratio = total * BYTES_PER_MICROSECOND / workload.traffic_bytes
        print(f"{get_case_name(case)}: {total:.0f} µs, {ratio:.2f}× the memory floor")
        print(*(LAUNCH_FORMAT.format(**launch) for launch in launches), sep="\n", flush=True)
        ESTIMATES_PATH.write_text(json.dumps(estimates, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
