"""Training on a Dataset, a DataLoader or an iterable."""

import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, TensorDataset

from fastdenoise import adapt, train_noise2noise, train_smsda
from fastdenoise.data.crops import CropSampler
from fastdenoise.data.datasets import open_image_set, take_sources
from tests.recipes.support import assert_same_weights, quiet, tiny_unet, write_png
from tests.training.support import ResidualFilter, create_interrupt_callback

CPU = torch.device("cpu")


def create_flat_images(count, channel_count=3):
    """Image i has the value i everywhere."""
    return torch.arange(count, dtype=torch.uint8).view(-1, 1, 1, 1).repeat(1, channel_count, 32, 32)


def sample_values(images, count):
    """(shot count, count): the 8-bit value of each crop."""
    return (CropSampler(open_image_set(images), 32).sample(count, CPU)[:, :, 0, 0, 0] * 255).round().long().tolist()


class CountingDataset(Dataset):
    """Generates a random image for any index, and never raises IndexError."""

    def __init__(self, length=10**12):
        self.length, self.indices = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.indices.append(index)
        assert len(self.indices) < 1000
        return torch.rand(3, 32, 32)


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


@pytest.mark.parametrize("length", [1, 10**12])
def test_a_dataset_is_read_lazily_and_its_augmentations_are_not_frozen(length):
    dataset, network = CountingDataset(length), ResidualFilter()
    train_noise2noise(dataset, quiet(30), network=network, batch=2)
    assert 60 <= len(dataset.indices) <= 60 + 32
    assert 0 <= min(dataset.indices) <= max(dataset.indices) < length
    assert len({round(float(crop.sum()), 3) for batch in network.inputs for crop in batch}) > 55


@pytest.mark.filterwarnings("ignore:the model is undertrained")
def test_the_other_recipes_read_a_dataset_lazily():
    dataset = CountingDataset()
    train_smsda(dataset, quiet(2))
    assert len(dataset.indices) == 32 + 2 * 32
    assert len(take_sources(CountingDataset(), 5)) == len(take_sources(itertools.repeat(torch.rand(32, 32)), 5)) == 5
    with pytest.raises(ValueError, match="1 or 3 channels, got 5"):
        adapt(TensorDataset(torch.rand(9, 5, 32, 32)), quiet(1), model=tiny_unet())


@pytest.mark.parametrize(
    "wrap",
    [
        Stream,
        lambda images: DataLoader(images, batch_size=3),
        lambda images: DataLoader(images, batch_size=None),
        lambda images: DataLoader(images, batch_size=2, collate_fn=list),
        lambda images: DataLoader(Stream(images), batch_size=7),
        lambda images: DataLoader(TensorDataset(images), batch_size=2),
        lambda images: DataLoader(TensorDataset(images, torch.zeros(len(images))), batch_size=2),
        lambda images: DataLoader([(image, "label") for image in images], batch_size=2),
    ],
)
def test_an_iterable_gives_each_item_once_in_each_epoch(wrap):
    assert sample_values(wrap(create_flat_images(20)), 50) == [[index % 20 for index in range(50)]]


@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_a_loader_of_pairs_keeps_sources_and_targets_together(batch_size):
    images = create_flat_images(5)
    loader = DataLoader(TensorDataset(images, images + 100), batch_size)
    assert sample_values(loader, 5) == [[0, 1, 2, 3, 4], [100, 101, 102, 103, 104]]


def test_a_loader_of_paths_is_read(tmp_path):
    for index, image in enumerate(create_flat_images(3)):
        write_png(tmp_path / f"{index}.png", image / 255)
    assert sample_values(DataLoader([str(path) for path in sorted(tmp_path.iterdir())], 2), 3) == [[0, 1, 2]]


def test_a_distributed_sampler_is_reshuffled_in_each_epoch():
    images = create_flat_images(20)
    (values,) = sample_values(DataLoader(images, 4, sampler=DistributedSampler(images, 1, 0)), 40)
    assert sorted(values[:20]) == sorted(values[20:]) == list(range(20))
    assert values[:20] != values[20:]


def test_the_target_of_a_pair_is_never_the_input():
    network = ResidualFilter()
    train_noise2noise(
        TensorDataset(torch.full((2, 3, 32, 32), 0.5), torch.ones(2, 3, 32, 32)), quiet(12), network=network
    )
    assert torch.stack(network.inputs).unique().tolist() == [0.5]


def test_a_generator_with_exactly_enough_items_trains_and_a_shorter_one_saves_a_checkpoint(tmp_path):
    options = {"network": ResidualFilter(), "batch": 4, "noise": "gaussian"}
    train_noise2noise(iter(torch.rand(20, 3, 32, 32)), quiet(5), **options)
    with pytest.raises(ValueError, match="exhausted"):
        train_noise2noise(iter(torch.rand(19, 3, 32, 32)), quiet(5, checkpoint=tmp_path / "run"), **options)
    assert (tmp_path / "run").exists()


def test_dark_patches_share_the_datasets_range_and_a_far_brighter_item_gets_its_own():
    items = [torch.rand(32, 32)] * 16 + [torch.full((32, 32), 0.01), 255 * torch.rand(32, 32)]
    *_, dark, bright = CropSampler(open_image_set(Stream(items)), 32).sample(18, CPU)[0]
    assert (dark.max(), bright.max()) == pytest.approx((0.01, 1), rel=0.01)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (torch.rand(2, 40, 40), "image 16 has 2 channels"),
        (torch.rand(3, 36, 40), "image 16 is too small for crops of 40×40"),
        (tuple(torch.rand(2, 3, 40, 40)), "image 16 has 2 images"),
        (torch.full((3, 40, 40), torch.inf), "image 16 has pixels that are NaN or infinite"),
        ({"image": torch.rand(3, 40, 40)}, "image 16 must be a tensor, a NumPy array or a path, got dict"),
    ],
)
def test_an_invalid_later_item_is_named(item, message):
    with pytest.raises((ValueError, TypeError), match=message):
        CropSampler(open_image_set(Stream([torch.rand(3, 40, 40)] * 16 + [item])), 40).sample(17, CPU)


def test_two_datasets_cannot_be_paired():
    with pytest.raises(ValueError, match=r"yields \(source, target\) pairs"):
        open_image_set(CountingDataset(), CountingDataset())


def test_a_run_on_a_dataset_with_random_augmentations_resumes_to_the_same_weights(tmp_path):
    def run_training(**options):
        return train_noise2noise(CountingDataset(), quiet(6, **options), network=ResidualFilter(), batch=2)

    with pytest.raises(KeyboardInterrupt):
        run_training(checkpoint=tmp_path / "run", callbacks=[create_interrupt_callback(3)])
    assert_same_weights(run_training(checkpoint=tmp_path / "run", resume=True), run_training())


@pytest.mark.parametrize("get_random", [random.random, random.Random().random], ids=["global", "private"])
def test_random_augmentations_do_not_change_a_datasets_identity(get_random):
    class Augmented(CountingDataset):
        def __getitem__(self, index):
            return torch.full((32, 32), get_random())

    state = random.getstate()
    assert open_image_set(Augmented()).settings == open_image_set(Augmented()).settings
    assert random.getstate() == state
