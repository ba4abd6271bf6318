"""A bounded sample of a directory of photos, in the form in which they are learned from."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdenoise.data.loading import Scene, Source, pack_mosaic, read_scenes
from fastdenoise.inference.mosaics import is_mosaic
from fastdenoise.inference.sampling import extract_sample
from fastdenoise.inference.tiling import select_evenly


def sample_photo(frame: Tensor, levels: tuple[float, float]) -> Tensor:
    """Up to a megapixel of patches of (C, H, W), stacked vertically, with `levels` mapped to 0 and 1."""
    return torch.cat(extract_sample(frame, levels).unbind(), dim=1)


def sample_photos(sources: Sequence[Source], max_count: int, skip_bad: bool = False) -> list[Tensor]:
    """Up to `max_count` images spread over the sources, each as its `sample_photo`.

    Without `skip_bad` every source is read, so that the error names the same files whatever the sample.
    """
    sources = select_evenly(sources, max_count) if skip_bad else sources
    selected, photos = select_evenly(range(len(sources)), max_count), []
    for index, frames in read_scenes([(source,) for source in sources], skip_bad):
        for shots, black, white in select_evenly(frames, max_count // len(selected)) if index in selected else ():
            photos.append(sample_photo(shots[0], (black, white)))
    return photos


def convert_channels(images: Tensor, channels: int) -> Tensor:
    reduced = images if images.shape[-3] <= channels else images.mean(-3, keepdim=True)
    return reduced.expand(*images.shape[:-3], channels, -1, -1)


def tile_color_sites(photo: Tensor) -> Tensor:
    """Rearranges a Bayer mosaic so that each quadrant is one color site, since `denoise` takes it site by site."""
    if not is_mosaic(photo):
        return photo
    sites = pack_mosaic(Scene(photo[None], 0.0, 1.0), "RGGB").shots[0]
    return torch.cat([torch.cat(row.unbind(), dim=1) for row in sites.chunk(2)])[None]
