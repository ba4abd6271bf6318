"""Benchmark results as tables and as JSON."""

import dataclasses
import json
import statistics
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from fastdenoise.bench.measure import Result
from fastdenoise.environment import describe_machine


def write_json(results: Sequence[Result], path: Path) -> None:
    record = {"machine": describe_machine(), "results": [dataclasses.asdict(result) for result in results]}
    path.write_text(json.dumps(record, indent=1) + "\n")


def _create_table(op: str, results: list[Result]) -> Table:
    table = Table(title=f"{op}, {results[0].backend} backend", title_justify="left", box=box.SIMPLE_HEAD)
    table.add_column("case")
    table.add_column("step")
    for heading in "ms", "spread", "÷ ours", "GB/s", "saved MB":
        table.add_column(heading, justify="right")
    for result in results:
        for step, timing in result.timings.items():
            ratio = timing.median_ms / result.timings["ours"].median_ms
            table.add_row(
                result.case if step == "ours" else "",
                step,
                f"{timing.median_ms:.3f}",
                f"{timing.spread:.0%}",
                f"{ratio:.2f}×",
                f"{result.gigabytes_per_second / ratio:.1f}",
                f"{result.saved_bytes[step] / 1e6:.2f}" if step in result.saved_bytes else "",
                style="bold" if step == "ours" else "",
            )
        table.add_row()
    return table


def print_tables(results: Sequence[Result], console: Console) -> None:
    console.print(", ".join(f"{name} {value}" for name, value in describe_machine().items()), end="\n\n", markup=False)
    summaries = []
    for op in dict.fromkeys(result.op for result in results):
        of_op = [result for result in results if result.op == op]
        console.print(_create_table(op, of_op))
        speedups = [result.speedup for result in of_op]
        summary = f"{op}: {statistics.geometric_mean(speedups):.1f}× as fast as the fastest alternative"
        if len(speedups) > 1:
            summary += f" (geometric mean; worst {min(speedups):.1f}×)"
        summaries.append(summary)
    console.print("Medians, with backward where the case has one. `copy` is the memory floor.")
    console.print("\n".join(summaries), style="bold", highlight=False)
