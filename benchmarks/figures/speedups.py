"""Draws the README's chart, or prints the tables of docs/results.md, from `fastdenoise bench --json`.

python -m benchmarks.figures.speedups RESULTS.json [--picture FILE.png]
"""

import json
import statistics
from pathlib import Path
from typing import Any

import typer
from matplotlib import pyplot


def print_tables(results: list[dict[str, Any]]) -> None:
    for op in dict.fromkeys(row["op"] for row in results):
        rows = [row for row in results if row["op"] == op]
        steps = sorted({step: None for row in rows for step in row["timings"]}, key=lambda step: step == "copy")
        print(f"| `{op}` | {' | '.join(steps)} | speed-up |\n|---|{'--:|' * (len(steps) + 1)}")
        for row in rows:
            times = [
                f"{row['timings'][step]['median_ms']:#.3g}".rstrip(".") if step in row["timings"] else ""
                for step in steps
            ]
            print(f"| {row['case']} | {' | '.join(times)} | {row['speedup']:.1f}× |")
        if len(rows) > 2:
            mean = statistics.geometric_mean(row["speedup"] for row in rows)
            print(f"| geometric mean |{' |' * len(steps)} {mean:.1f}× |")
        print()


def draw(record: dict[str, Any], picture: Path) -> None:
    results = record["results"]
    figure, axes = pyplot.subplots(figsize=(9, 1 + len(results) / 5), layout="constrained")
    for op in dict.fromkeys(row["op"] for row in results):
        speedups = {index: row["speedup"] for index, row in enumerate(results) if row["op"] == op}
        axes.bar_label(axes.barh(list(speedups), list(speedups.values()), label=op), fmt=" %.1f×", fontsize=8)
    axes.set_yticks(range(len(results)), [row["case"] for row in results], fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel="speed-up over the faster of eager and compiled PyTorch", ylim=(len(results) - 0.4, -0.6))
    machine = record["machine"]
    axes.set_title(f"{machine['cpu']}, {machine['threads']} threads" if machine["gpu"] == "none" else machine["gpu"])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    figure.savefig(picture, dpi=110)


def main(results: Path, picture: Path | None = None) -> None:
    record = json.loads(results.read_text())
    print_tables(record["results"])
    if picture:
        draw(record, picture)


if __name__ == "__main__":
    typer.run(main)
