"""Running a network over the tiles of a frame, and writing the checked result into the frame."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastdenoise.inference.cells import CELL_SIDE, get_cell_region, list_strips
from fastdenoise.inference.normalization import Normalization
from fastdenoise.inference.output_check import CHECK_PERIOD, CHECK_RADIUS, ResidualLimits, check_residual
from fastdenoise.inference.rounding import ROUNDING_PERIOD, subtract_residual
from fastdenoise.inference.tiling import Tile

_CHUNK_WIDTH = 1024


@dataclass(frozen=True, kw_only=True)
class FrameJob:
    frame: Tensor
    run: Callable[[Tensor], Tensor]
    network_channel_count: int
    is_gray: bool
    """Whether the frame's channels are equal, and must stay so."""
    normalization: Normalization
    limits: ResidualLimits | None
    """None if the output is not checked."""
    integer_limits: tuple[float, float] | None
    """None if the result is not rounded."""
    keeps_counts: bool
    """Whether rounding keeps the sum of sparse counts. A user's model may be meant to change it."""
    strength: float
    device: torch.device

    def execute(self, tiles: Sequence[Tile]) -> int:
        """Overwrites the frame. Returns the number of samples at which the check backed off.

        Rows are written once no later tile reads them and the check has the residual around them. So the residual
        is held for about one row of tiles, and the image is not copied.
        """
        channel_count, height, width = self.frame.shape
        tile_rows = [list(row) for _, row in itertools.groupby(tiles, lambda tile: tile.core[0].start)]
        residual = torch.empty(channel_count, 0, width, dtype=torch.float32, device=self.device)
        top = written_end = backed_off_count = 0
        for row, next_row in zip(tile_rows, [*tile_rows[1:], None], strict=True):
            core = row[0].core[0]
            kept = residual[:, max(written_end - CHECK_RADIUS, 0) - top :]
            top = core.start - kept.shape[1]
            residual = kept.new_empty(channel_count, core.stop - top, width)
            residual[:, : kept.shape[1]] = kept
            del kept
            for tile in row:
                residual[:, core.start - top :, tile.core[1]] = self._predict_residual(tile)
            end = height
            if next_row:
                end = min(core.stop - CHECK_RADIUS, next_row[0].window[0].start) // CHECK_PERIOD * CHECK_PERIOD
            if end > written_end:
                for left in range(0, width, _CHUNK_WIDTH):
                    region = slice(written_end, end), slice(left, min(left + _CHUNK_WIDTH, width))
                    backed_off_count += self._write_region(residual, top, *region)
                written_end = end
        return backed_off_count

    def _predict_residual(self, tile: Tile) -> Tensor:
        """Returns the network's input minus its output, for the core of `tile`."""
        noisy, is_kept = self.normalization.apply(self.frame[None, :, *tile.window].to(self.device), [tile.window])
        core, input = noisy[..., *tile.core_in_window], noisy.expand(-1, self.network_channel_count, -1, -1)
        output = self.run(input)
        if output.shape != input.shape:
            raise ValueError(f"model must return its input's shape {tuple(input.shape)}, got {tuple(output.shape)}")
        output = output[..., *tile.core_in_window].float()
        is_averaged = self.is_gray or output.shape[1] != core.shape[1]
        residual = core.sub_(output.mean(dim=1, keepdim=True) if is_averaged else output)
        if not residual.sum().isfinite():
            raise ValueError("model returned NaN or infinite values")
        return (residual if is_kept is None else residual.mul_(is_kept[..., *tile.core_in_window]))[0]

    def _write_region(self, residual: Tensor, top: int, rows: slice, columns: slice) -> int:
        """`residual` has the frame's width, and starts at row `top`."""
        radius = 0 if self.limits is None else CHECK_RADIUS
        window_rows, window_columns = window = (
            slice(max(rows.start - radius, 0), min(rows.stop + radius, top + residual.shape[1])),
            slice(max(columns.start - radius, 0), min(columns.stop + radius, residual.shape[2])),
        )
        inner = Tile(window, (rows, columns)).core_in_window
        residual, backed_off_count = residual[:, window_rows.start - top : window_rows.stop - top, window_columns], 0
        if self.limits is not None:
            residual = residual.clone(memory_format=torch.contiguous_format)
            is_backed_off = check_residual(residual, self.limits, window)
            backed_off_count = int(is_backed_off[:, *get_cell_region(inner)].sum()) * CELL_SIDE**2
        stored, residual = self.frame[:, rows, columns], residual[:, *inner]
        unit = self.normalization.unit * self.strength
        for strip in list_strips(stored, ROUNDING_PERIOD, self.device):
            operands = stored[:, strip].to(self.device), residual[:, strip]
            stored[:, strip].copy_(subtract_residual(*operands, unit, self.integer_limits, self.keeps_counts))
        return backed_off_count
