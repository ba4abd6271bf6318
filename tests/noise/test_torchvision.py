"""The modules as torchvision v2 transforms."""

import collections
import pickle
import sys
from typing import NamedTuple

import pytest
import torch
from PIL import Image as PILImage
from torchvision import tv_tensors
from torchvision.transforms import v2

from fastdenoise import BernoulliNoise, GaussianNoise, PseudoISP
from tests.noise.test_modules import MODULES

parametrize_modules = pytest.mark.parametrize("module_type", [*MODULES, PseudoISP])


class Pair(NamedTuple):
    label: int
    image: torch.Tensor


def create_annotations():
    boxes = tv_tensors.BoundingBoxes([[1.0, 2.0, 8.0, 9.0]], format="XYXY", canvas_size=(16, 16))
    return {"mask": tv_tensors.Mask(torch.randint(3, (16, 16), dtype=torch.uint8)), "boxes": boxes, "id": "a"}


@parametrize_modules
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.uint16])
def test_image_keeps_its_type_and_gets_the_noise_of_a_plain_tensor(module_type, dtype):
    module, clean = module_type(), tv_tensors.Image(v2.functional.to_dtype(torch.rand(3, 16, 16), dtype, scale=True))
    target = {**create_annotations(), "weights": torch.rand(16, 16)}
    torch.manual_seed(1)
    noisy, output_target = v2.Compose([module])(clean, target)
    torch.manual_seed(1)
    expected = module(clean.as_subclass(torch.Tensor))
    assert (type(noisy), type(expected), noisy.dtype) == (tv_tensors.Image, torch.Tensor, dtype)
    assert torch.equal(noisy, expected)
    assert not torch.equal(noisy, clean)
    assert list(output_target) == list(target)
    assert all(output_target[key] is value for key, value in target.items())


def test_following_flip_moves_source_mask_and_target_together():
    clean = tv_tensors.Image(1 + torch.rand(3, 16, 16))
    noisy, is_kept = BernoulliNoise(0.5, return_mask=True)(clean)
    noisy, is_kept, target = v2.RandomHorizontalFlip(p=1)(noisy, is_kept, clean)
    assert torch.equal(target, clean.flip(-1))
    assert torch.equal(noisy, target.data * is_kept.data)


@pytest.mark.parametrize(
    "create_sample",
    [
        lambda image: {"label": torch.tensor(1.0), **create_annotations(), "image": image, "depth": torch.ones(4, 4)},
        lambda image: [create_annotations(), (image, torch.ones(3, 16, 16)), None],
        lambda image: collections.OrderedDict(labels=torch.tensor([1, 2]), image=image),
        lambda image: collections.defaultdict(list, image=image),
        lambda image: Pair(1, image),
    ],
)
@pytest.mark.parametrize("image_type", [torch.Tensor, tv_tensors.Image])
def test_only_the_image_of_a_nested_sample_changes(create_sample, image_type):
    image = torch.rand(3, 16, 16).as_subclass(image_type)
    sample = create_sample(image)
    flatten = torch.utils._pytree.tree_flatten
    (outputs, output_structure), (inputs, structure) = flatten(GaussianNoise(0.1)(sample)), flatten(sample)
    assert output_structure == structure
    assert [after is not before for after, before in zip(outputs, inputs, strict=True)] == [x is image for x in inputs]


def test_each_image_of_a_sample_gets_its_own_noise():
    image = tv_tensors.Image(torch.zeros(3, 8, 8))
    first, second = GaussianNoise(0.1)(image, image)
    assert (first * second * (first - second)).all()


def test_video_has_one_level_and_a_mask_for_each_frame():
    videos = tv_tensors.Video(torch.ones(6, 4, 3, 40, 40))
    noisy, is_kept = BernoulliNoise(return_mask=True)(videos)
    ratios = is_kept.float().mean((2, 3, 4))
    assert type(noisy) is tv_tensors.Video
    assert torch.equal(noisy, videos.data * is_kept.data)
    assert ratios.std(1).max() < 0.03 < ratios.mean(1).std()
    assert not torch.equal(is_kept[:, 0], is_kept[:, 1])


def test_subclass_and_gradient_are_kept():
    class Photo(tv_tensors.Image):
        pass

    leaf = torch.rand(3, 8, 8, requires_grad=True)
    noisy = GaussianNoise()(leaf.as_subclass(Photo))
    assert type(noisy) is Photo
    assert torch.autograd.grad(noisy.sum(), leaf)[0].eq(1).all()


def test_annotation_alone_passes_through():
    mask = create_annotations()["mask"]
    assert GaussianNoise()(mask) is mask


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ((PILImage.new("RGB", (8, 8)), torch.ones(8, 8)), "PIL image"),
        ((torch.ones(3, 8, 8).numpy(),), r"image tensor, got \['ndarray'\]"),
        ((torch.ones(3, 8, 8).numpy(), tv_tensors.Mask(torch.ones(8, 8))), r"got \['ndarray', 'Mask'\]"),
        (({},), r"image tensor, got \[\]"),
        ((tv_tensors.Image(torch.ones(3, 8, 8, dtype=torch.int32)),), "got torch.int32"),
    ],
)
def test_sample_without_a_usable_image_is_an_error(sample, message):
    with pytest.raises(TypeError, match=message):
        GaussianNoise()(*sample)


def test_torchvision_and_pillow_are_not_imported(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] in ("torchvision", "PIL")]:
        monkeypatch.setitem(sys.modules, name, None)  # an import then raises
    noisy, label = pickle.loads(pickle.dumps(GaussianNoise(0.1)))(torch.zeros(3, 8, 8), 7)
    assert (bool(noisy.all()), label) == (True, 7)


def test_sample_compiles_and_exports():
    module, image, mask = GaussianNoise(0.1), torch.zeros(3, 32, 32), torch.ones(32, 32)
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for run in compiled, torch.export.export(module, ({"image": image}, mask)).module():
        sample, output_mask = run({"image": image}, mask)
        assert sample["image"].std().item() == pytest.approx(0.1, rel=0.1)
        assert torch.equal(output_mask, mask)
    compiled = torch.compile(module, fullgraph=True, backend="eager")  # aot_eager rejects any TVTensor in torch 2.11
    noisy, output_mask = compiled(tv_tensors.Image(image), tv_tensors.Mask(mask))
    assert (type(noisy), type(output_mask)) == (tv_tensors.Image, tv_tensors.Mask)
    assert noisy.std().item() == pytest.approx(0.1, rel=0.1)


def test_module_is_traceable_as_the_root_and_takes_its_input_by_name():
    module, x = GaussianNoise((0.1, 0.1)), torch.zeros(2, 3, 32, 32)
    exported = torch.export.export(module, (x,), dynamic_shapes={"x": {0: torch.export.Dim.DYNAMIC}}).module()
    for noisy in torch.fx.symbolic_trace(module)(x), module(x=x), exported(torch.zeros(3, 3, 32, 32)):
        assert noisy.std().item() == pytest.approx(0.1, rel=0.1)
