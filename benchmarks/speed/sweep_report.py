"""Prints a sweep: every case, worst first, and then the summaries of docs/results.md.

python -m benchmarks.speed.sweep_report RESULTS.json
"""

import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

SMALL_BYTES = 10**5  # below this, the cost of a call decides
LARGE_BYTES = 32 * 10**6  # above this, the input has left the caches


class Row(TypedDict):
    number: int
    family: str
    op: str
    case: str
    interface: str
    input_bytes: int
    threads: int
    instruction_set: str
    ms: dict[str, float]
    speedup: float


GROUPS: dict[str, Callable[[Row], bool]] = {
    "all": lambda row: True,
    "eager, under 100 kB": lambda row: row["interface"] != "compiled" and row["input_bytes"] < SMALL_BYTES,
    "eager, larger": lambda row: row["interface"] != "compiled" and row["input_bytes"] >= SMALL_BYTES,
    "compiled, under 100 kB": lambda row: row["interface"] == "compiled" and row["input_bytes"] < SMALL_BYTES,
    "compiled, larger": lambda row: row["interface"] == "compiled" and row["input_bytes"] >= SMALL_BYTES,
}


def _compute_floor_ratio(row: Row) -> float:
    return row["ms"]["ours"] / row["ms"]["copy"]


def _format_summary(rows: list[Row]) -> str:
    speedups = [row["speedup"] for row in rows]
    slower = sum(speedup < 1 for speedup in speedups)
    return f"{statistics.geometric_mean(speedups):.1f}× ({slower} of {len(rows)})" if rows else ""


def print_report(rows: list[Row]) -> None:
    print("speed-up  ours ms  eager ms  compiled  ÷ floor  case")
    for row in sorted(rows, key=lambda row: row["speedup"]):
        times = " ".join(f"{row['ms'][step]:9.3f}" for step in ("ours", "eager", "compiled"))
        where = f"#{row['number']} {row['instruction_set']} ×{row['threads']}"
        print(f"{row['speedup']:6.2f}× {times} {_compute_floor_ratio(row):8.1f}  {where} {row['op']} {row['case']}")

    families = list(dict.fromkeys(row["family"] for row in rows))
    print("\nGeometric mean of the speed-ups, and how many cases are slower than PyTorch:\n")
    print(f"| Cases | {' | '.join(families)} |\n|---|{'--:|' * len(families)}")
    for name, belongs in GROUPS.items():
        cells = [
            _format_summary([row for row in rows if row["family"] == family and belongs(row)]) for family in families
        ]
        print(f"| {name} | {' | '.join(cells)} |")

    print("\nTime over the memory floor, for inputs from 32 MB:")
    for prefix in "switch_norm", "patch":
        ratios = [
            _compute_floor_ratio(r) for r in rows if r["op"].startswith(prefix) and r["input_bytes"] >= LARGE_BYTES
        ]
        print(f"{prefix}: {', '.join(f'{ratio:.1f}' for ratio in sorted(ratios))}")


if __name__ == "__main__":
    print_report(json.loads(Path(sys.argv[1]).read_text()))
