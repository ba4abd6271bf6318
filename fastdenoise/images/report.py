"""The HTML report of a denoising run: one file, with no scripts and no links."""

import base64
import math
from pathlib import Path
from typing import Any

import numpy as np

from fastdenoise._atomic import replace_atomically
from fastdenoise._messages import escape_controls
from fastdenoise.images.codecs.png import encode_png
from fastdenoise.images.comparison import Comparison

MAX_PICTURED_FILES = 40
"""Further files get a chart but no crops, so that a browser can still open the report."""


class Report:
    def __init__(self, strength: float) -> None:
        self._strength = strength
        self._entries: list[tuple[Path, Comparison | None, str | None]] = []
        self._failures: list[str] = []

    def add(self, source: Path, comparison: Comparison | None, note: str | None = None) -> None:
        """A `comparison` of None stands for a file that was copied as it is."""
        if comparison and len(self._entries) >= MAX_PICTURED_FILES:
            comparison = comparison._replace(pictures=())
        self._entries.append((source, comparison, note))

    def add_failure(self, message: str) -> None:
        self._failures.append(message)

    def write(self, path: Path, overwrite: bool) -> None:
        import jinja2  # most runs write no report

        environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
        filters: dict[str, Any] = {
            "escape_controls": escape_controls,
            "png_url": _create_png_url,
            "axis_top": _compute_axis_limit,
        }
        environment.filters.update(filters)
        template = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
        page = template.render(
            entries=self._entries,
            failures=self._failures,
            strength=self._strength,
            max_pictured_files=MAX_PICTURED_FILES,
        )
        # The report shows the pixels of every input.
        with replace_atomically(
            path, overwrite=overwrite, sources=[source for source, *_ in self._entries]
        ) as temporary:
            temporary.write_text(page, encoding="utf-8")


def _create_png_url(picture: np.ndarray) -> str:
    return "data:image/png;base64," + base64.b64encode(encode_png(picture)).decode()


def _compute_axis_limit(curves: list[list[tuple[float, float]]]) -> float:
    """A round number that no level exceeds."""
    highest = max([1.0, *(level for curve in curves for _, level in curve)])
    decade = 10 ** math.floor(math.log10(highest))
    return next(step * decade for step in (1, 2, 4, 6, 8, 10) if step * decade >= highest)
