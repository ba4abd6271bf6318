import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdenoise.inference.tiling import plan_tiles, spread_patches

sides = st.integers(1, 150)


@settings(max_examples=150)
@given(sides, sides, st.integers(0, 20), st.sampled_from([1, 2, 8, 16]), st.integers(100, 9000))
def test_tiles_cover_the_image_with_their_margins_and_within_the_budget(height, width, reach, period, budget):
    tiles = plan_tiles(height, width, reach, period, budget)
    covered = np.zeros((height, width), int)
    for tile in tiles:
        covered[tile.core] += 1
        assert covered[tile.window].size <= max(budget, (3 * (reach + period)) ** 2)
        for window, core, length in zip(tile.window, tile.core, (height, width), strict=True):
            assert window.start % period == 0
            assert 0 <= window.start <= max(0, core.start - reach)
            assert length >= window.stop >= min(length, core.stop + reach)
    assert (covered == 1).all()


def test_little_is_recomputed():
    assert len(plan_tiles(1080, 1920, 107, 16, 2**21)) == 1
    windows = [tile.window for tile in plan_tiles(4000, 6000, 107, 16, 2**21)]
    assert sum((y.stop - y.start) * (x.stop - x.start) for y, x in windows) < 1.35 * 4000 * 6000


@given(st.integers(1, 5000), st.integers(0, 5000), st.booleans())
def test_patches_are_alike_and_inside_the_image(short, extra, wide):
    height, width = (short, 2**20 // short + 1 + extra)[:: 1 if wide else -1]
    patches = spread_patches(height, width, 16, 256)
    ((tall, broad),) = {(y.stop - y.start, x.stop - x.start) for y, x in patches}
    assert 2**19 <= len(patches) * tall * broad <= 2**20
    assert all(y.start >= 0 and x.start >= 0 and y.stop <= height and x.stop <= width for y, x in patches)
