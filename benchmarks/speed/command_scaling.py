"""What ten times the pixels, or ten times the files, costs each command. Needs Linux with glibc.

python -m benchmarks.speed.command_scaling [COMMAND...]

Each figure is from a fresh process that first runs the command on one tiny image, which leaves start-up out.
"""

import contextlib
import io
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer

from benchmarks.speed.memory import get_peak_megabytes, reset_peak_memory
from fastdenoise.cli import app
from fastdenoise.images.codecs.png import encode_png

TRAINING = "{input} -o {output} --steps 10 --device cpu"
COMMANDS = {
    "denoise": "denoise {input} -o {output} --device cpu",
    "evaluate": "evaluate {input} {input}",
    "noise2noise": f"train noise2noise {TRAINING}",
    "adapt": f"train adapt {TRAINING}",
    "smsda": f"train smsda {TRAINING}",
}


class Input(NamedTuple):
    files: int
    height: int
    width: int

    def get_directory(self, root: Path) -> Path:
        return root / "-".join(map(str, self))


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


TINY = Input(1, 64, 64)
GROWTH = {
    "1.2 → 12 megapixels": (Input(1, 1000, 1200), Input(1, 3000, 4000)),
    "200 → 2,000 files": (Input(200, 64, 64), Input(2000, 64, 64)),
}


def write_noisy_ramps(input: Input, root: Path) -> None:
    input.get_directory(root).mkdir()
    ramp, generator = np.linspace(50, 200, input.width)[:, None], np.random.default_rng(0)
    for index in range(input.files):
        pixels = ramp + generator.normal(0, 8, (input.height, input.width, 3))
        (input.get_directory(root) / f"{index}.png").write_bytes(encode_png(pixels.clip(0, 255).astype(np.uint8)))


def run_command(command: str, directory: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch, io.StringIO() as log:
        arguments = [word.format(input=directory, output=Path(scratch, "result")) for word in command.split()]
        with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
            status = app(arguments, standalone_mode=False)
        if status:
            raise RuntimeError(log.getvalue())


def measure_cost(command: str, input: Input, root: Path) -> Cost:
    run_command(command, TINY.get_directory(root))
    initial_megabytes, start, cpu_start = reset_peak_memory(), time.perf_counter(), time.process_time()
    run_command(command, input.get_directory(root))
    return Cost(time.perf_counter() - start, time.process_time() - cpu_start, get_peak_megabytes() - initial_megabytes)


def main(names: Annotated[list[str] | None, typer.Argument(help=", ".join(COMMANDS))] = None) -> None:
    print("| Command | Input | Seconds | CPU seconds | Peak memory, MB |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
        root = Path(directory)
        for input in TINY, *(input for pair in GROWTH.values() for input in pair):
            write_noisy_ramps(input, root)
        for name in names or COMMANDS:
            for growth, inputs in GROWTH.items():
                small, large = (fresh.submit(measure_cost, COMMANDS[name], input, root).result() for input in inputs)
                cells = [
                    f"{a:.{digits}f} → {b:.{digits}f}" for a, b, digits in zip(small, large, (2, 2, 0), strict=True)
                ]
                print(f"| `{name}` | {growth} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
