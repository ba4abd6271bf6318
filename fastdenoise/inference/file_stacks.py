"""The stacks in a multi-page file: the pages of one channel, shape and dtype."""

from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path

from fastdenoise.images.channel_layout import read_channel_layout
from fastdenoise.images.errors import ImageError
from fastdenoise.images.page import Page
from fastdenoise.images.reading import open_image
from fastdenoise.inference.pages import PageStack
from fastdenoise.inference.stacks import get_max_reference_count

MAX_REFERENCE_BYTES = 200 * 10**6
"""The memory for the reference pages of one file. Stacks that get none are denoised page by page."""


def read_stacks(path: Path) -> list[PageStack | None]:
    """Decodes the file, and returns the stack of each page that is not a preview."""
    layout, keys = read_channel_layout(path), []
    references: defaultdict[Hashable, dict[int, Page]] = defaultdict(dict)
    counts: defaultdict[Hashable, int] = defaultdict(int)
    steps: defaultdict[Hashable, int] = defaultdict(lambda: 1)
    free_bytes = MAX_REFERENCE_BYTES
    try:
        with open_image(path) as image:
            for index, page in enumerate(image.read_pages(previews=False)):
                key = layout.get_channel(index), page.pixels.shape, page.pixels.dtype, repr(page.color_slices)
                keys.append(key)
                pages, size = references[key], page.pixels.nbytes
                if counts[key] % steps[key] == 0 and size <= free_bytes:
                    pages[counts[key]], free_bytes = page, free_bytes - size
                counts[key] += 1
                # The length of the stack is not known yet, so the references are thinned out as it grows.
                if len(pages) > get_max_reference_count(page.pixels.size):
                    steps[key] *= 2
                    references[key] = {position: pages[position] for position in pages if position % steps[key] == 0}
                    free_bytes += size * (len(pages) - len(references[key]))
    except ImageError:  # the pipeline's reader reports it
        return []
    stacks = {key: PageStack(list(pages.values())) for key, pages in references.items() if pages and counts[key] > 1}
    return [stacks.get(key) for key in keys]
