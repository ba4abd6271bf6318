"""Directories and lists of images, cached in memory up to a limit."""

import math
import random
from collections.abc import Sequence

from fastdenoise.data.image_set import FormatDetector, ImageSet
from fastdenoise.data.loading import Group, Scene, compute_checksum, pack_mosaic, read_scenes

MAX_CACHE_BYTES = 2**31
_TILE_SIDE = 256
# A refill decodes this many times the cache's size. More would mix more images, and take longer.
_REFILL_READ_RATIO = 2


def _sample_tiles(scene: Scene, byte_count: float, generator: random.Random) -> list[Scene]:
    """The whole scene if it fits, otherwise random tiles of it that take `byte_count` bytes on average."""
    if scene.shots.nbytes <= byte_count:
        return [scene._replace(shots=scene.shots.contiguous())]
    tiles = [tile for band in scene.shots.split(_TILE_SIDE, -2) for tile in band.split(_TILE_SIDE, -1)]
    tiles = [tile for tile in tiles if tile.shape == tiles[0].shape]
    count = min(int(byte_count / tiles[0].nbytes + generator.random()), len(tiles))
    return [scene._replace(shots=tile.clone().contiguous()) for tile in generator.sample(tiles, count)]


class ImageCollection(ImageSet):
    """Reads every image once, and raises one ValueError that names all invalid ones.

    An image that exceeds its part of `max_bytes` contributes random tiles. The cache is then refilled from random
    images whenever the run has sampled as many pixels as it holds.
    """

    def __init__(self, groups: Sequence[Group], mosaic: str = "none", max_bytes: float = MAX_CACHE_BYTES) -> None:
        self._groups, self._max_bytes = groups, max_bytes
        # The same tiles in every process, and after a resume.
        generator, detector = random.Random(0), FormatDetector(mosaic)
        tiles, checksum, self._total_bytes = [], 0, 0
        for index, scenes in read_scenes(groups):
            for scene in scenes:
                detector.add_scene(scene, groups[index], index)
                self._total_bytes += scene.shots.nbytes
                tiles += _sample_tiles(scene, max_bytes / len(groups) / len(scenes), generator)
            checksum = compute_checksum(scenes, checksum)
        self.mosaic = detector.get_format().mosaic
        self._is_partial = sum(tile.shots.nbytes for tile in tiles) < self._total_bytes
        super().__init__(self._pack_in_place(tiles))
        self.settings["image checksum"] = checksum
        self._min_side = min(min(tile.shots.shape[-2:]) for tile in self.scenes)
        self._refill_pixel_count, self._refill_index = self.pixel_count, 0

    def _pack_in_place(self, tiles: list[Scene]) -> list[Scene]:
        for index, tile in enumerate(tiles):
            tiles[index] = pack_mosaic(tile, self.mosaic)
        return tiles

    def seek(self, pixel_count: int) -> None:
        refill_index = pixel_count // self._refill_pixel_count
        if not self._is_partial or refill_index == self._refill_index:
            return
        generator = random.Random(refill_index)
        count = math.ceil(len(self._groups) * min(_REFILL_READ_RATIO * self._max_bytes / self._total_bytes, 1))
        # Releases the cache first. The tile that stays keeps the set from being empty.
        tiles = [self.scenes[0]]
        self.set_scenes(tiles)
        new_tiles = [
            tile
            for _, scenes in read_scenes(generator.sample(self._groups, count))
            for scene in scenes
            for tile in _sample_tiles(scene, self._max_bytes / count / len(scenes), generator)
        ]
        # The crop size was chosen for the first tiles.
        new_tiles = [tile for tile in self._pack_in_place(new_tiles) if min(tile.shots.shape[-2:]) >= self._min_side]
        self.set_scenes(new_tiles or tiles)
        self._refill_index = refill_index
