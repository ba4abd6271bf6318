"""Letter-like strokes, which need no font."""

import random

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdenoise.devices import copy_to_device

_GLYPH_COUNT, _STROKE_COUNT, _HEIGHT, _WIDTH = 48, 4, 32, 20


class Alphabet:
    """Random glyphs, each a chain of strokes between the points of a 3×4 lattice."""

    def __init__(self) -> None:
        corners = torch.stack([torch.randint(n, (_GLYPH_COUNT, _STROKE_COUNT + 1, 1, 1)) for n in (4, 3)], dim=-1)
        corners = corners * torch.tensor([7.0, 6.0]) + torch.tensor([5.0, 3.5])
        pixels = torch.cartesian_prod(torch.arange(_HEIGHT), torch.arange(_WIDTH)).view(_HEIGHT, _WIDTH, 2)
        offsets, strokes = pixels - corners[:, :-1], corners.diff(dim=1)
        along = ((offsets * strokes).sum(-1, keepdim=True) / (strokes.square().sum(-1, keepdim=True) + 1e-6)).clamp(
            0, 1
        )
        self.distances = (offsets - along * strokes).norm(dim=-1).amin(1)
        self.distances[: _GLYPH_COUNT // 8] = _WIDTH  # spaces
        self.random = random.Random(int(torch.randint(2**31, ())))

    def render_line(self, letter_count: int, height: int, thickness: float) -> Tensor:
        """The ink of random letters in [0, 1], `height` pixels high, with strokes `thickness` pixels wide."""
        distances = torch.cat(self.distances[torch.randint(_GLYPH_COUNT, (letter_count,))].unbind(), dim=1)
        scale = height / _HEIGHT
        distances = F.interpolate(distances[None, None], scale_factor=scale, mode="bilinear")[0, 0] * scale
        return (thickness / 2 + 0.5 - distances).clamp(0, 1)

    def render_page(self, size: int, is_dense: bool = False) -> Tensor:
        """Lines of text of one size, as (size, size) ink. On a dense page they are full and close together."""
        height = round(6.5 * 6 ** self.random.random() ** 2)
        thickness, pitch = (
            max(0.8, height * self.random.uniform(0.04, 0.14)),
            self.random.uniform(1, 2 - 0.6 * is_dense),
        )
        ink = torch.zeros(size + height, size)
        for top in range(0, size, round(height * pitch)):
            letter_count = self.random.randint(2 * size // height if is_dense else 1, 3 * size // height + 1)
            line = self.render_line(letter_count, height, thickness)[:, :size]
            ink[top : top + len(line), : line.shape[1]] = line
        return ink[:size]


class TextOverlay:
    """Noise2Noise's text corruption: strings in random colors, over a given fraction of the pixels."""

    _PAGE_COUNT, _COLOR_COUNT = 8, 256

    def __init__(self, size: int, max_coverage: float) -> None:
        """Lays out pages from which squares of up to `size` pixels are cut."""
        alphabet, side, margin = Alphabet(), 2 * size, 64
        generator = alphabet.random
        # For each pixel: the fraction of the page that was covered before its string came, and that string.
        self.prior_coverage = torch.ones(self._PAGE_COUNT, side, side)
        self.string = torch.zeros(self._PAGE_COUNT, side, side, dtype=torch.long)
        for prior_coverage, string in zip(self.prior_coverage, self.string, strict=True):
            coverage = 0.0
            while coverage < max_coverage:
                ink = (
                    alphabet.render_line(generator.randint(3, 8), generator.randint(12, 36), generator.uniform(1, 3))
                    > 0.5
                )
                top, left = generator.randint(-margin // 2, side - 1), generator.randint(-2 * margin, side - 1)
                ink = ink[max(-top, 0) : side - top, max(-left, 0) : side - left]
                box = slice(max(top, 0), max(top, 0) + len(ink)), slice(max(left, 0), max(left, 0) + ink.shape[1])
                ink &= prior_coverage[box] == 1
                prior_coverage[box].masked_fill_(ink, coverage)
                string[box].masked_fill_(ink, generator.randrange(self._COLOR_COUNT))
                coverage += int(ink.sum()) / side**2

    def __call__(self, images: Tensor, coverage: Tensor | float) -> Tensor:
        """`images` is (N, C, H, W); `coverage` is a number or (N, 1, 1, 1)."""
        count, channels, height, width = images.shape
        indices = [
            torch.randint(n, (count,))
            for n in (self._PAGE_COUNT, self.string.shape[1] - height + 1, self.string.shape[2] - width + 1)
        ]
        prior_coverage, string = (
            copy_to_device(pages.unfold(1, height, 1).unfold(2, width, 1)[*indices], images.device)
            for pages in (self.prior_coverage, self.string)
        )
        palettes = torch.rand(count, channels, self._COLOR_COUNT, device=images.device)
        colors = palettes.gather(2, string.flatten(1)[:, None].expand(-1, channels, -1)).view(images.shape)
        return torch.where(prior_coverage[:, None] < coverage, colors, images)
