"""Finds the images in a sample, by the rules of `torchvision.transforms.v2`.

Neither torchvision nor Pillow is imported: a sample can contain their types only if the caller has imported them.
"""

import copy
import sys
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, fx
from torch.compiler import is_dynamo_compiling

AddNoise = Callable[[Any, bool], Any]
"""From a plain tensor and whether it is a video, to the noisy tensor or to that and a mask."""
_TV_TENSORS = "torchvision.tv_tensors"


def _map_leaves(function: Callable[[Any], Any], sample: Any) -> Any:
    """Applies `function` depth first, and rebuilds the containers with their types."""
    if isinstance(sample, Tensor):
        return function(sample)
    if isinstance(sample, Mapping):
        items = {key: _map_leaves(function, value) for key, value in sample.items()}
        if type(sample) is dict or not hasattr(sample, "update"):
            return items
        (result := copy.copy(sample)).update(items)
        return result
    if type(sample) in (tuple, list):
        return type(sample)([_map_leaves(function, item) for item in sample])
    if isinstance(sample, tuple) and hasattr(sample, "_fields"):
        return type(sample)(*[_map_leaves(function, item) for item in sample])
    return function(sample)


def _select_images(leaves: list[Any]) -> list[bool]:
    """Each `Image` and `Video`. If there is none, the first plain tensor that is not a scalar or a vector."""
    pillow, tv_tensors = sys.modules.get("PIL.Image"), sys.modules.get(_TV_TENSORS)
    if pillow is not None and any(isinstance(leaf, pillow.Image) for leaf in leaves):
        raise TypeError("images must be tensors, got a PIL image: convert it with v2.ToImage()")
    image_types = () if tv_tensors is None else (tv_tensors.Image, tv_tensors.Video)
    if any(is_selected := [isinstance(leaf, image_types) for leaf in leaves]):
        return is_selected
    is_annotation = [tv_tensors is not None and isinstance(leaf, tv_tensors.TVTensor) for leaf in leaves]
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and not is_annotation[index] and (leaf.dim() >= 2 or len(leaves) == 1):
            return [other == index for other in range(len(leaves))]
    if not leaves or not all(is_annotation):
        raise TypeError(f"the sample must contain an image tensor, got {[type(leaf).__name__ for leaf in leaves]}")
    return is_selected


def _transform_image(add_noise: AddNoise, image: Tensor) -> Any:
    tv_tensors, image_type = sys.modules.get(_TV_TENSORS), type(image)
    if tv_tensors is None or not isinstance(image, tv_tensors.TVTensor):
        return add_noise(image, False)
    # Dynamo cannot trace as_subclass(Tensor). An op on a TVTensor also gives a plain tensor, more slowly.
    plain = image.view_as(image) if is_dynamo_compiling() else image.as_subclass(Tensor)
    result = add_noise(plain, isinstance(image, tv_tensors.Video))
    noisy, mask = result if isinstance(result, tuple) else (result, None)
    # tv_tensors.wrap copies the metadata of a subclass, but breaks a compiled graph.
    is_subclass = image_type is not tv_tensors.Image and image_type is not tv_tensors.Video
    noisy = tv_tensors.wrap(noisy, like=image) if is_subclass else noisy.as_subclass(image_type)
    return noisy if mask is None else (noisy, mask.as_subclass(tv_tensors.Mask))


def transform_sample(add_noise: AddNoise, first: Any, others: tuple[Any, ...]) -> Any:
    """Replaces each image of the sample `(first, *others)`. Without `others` the sample is `first` itself."""
    # Where torch.fx traces the module as its root, `others` is a proxy too.
    if (type(first) is Tensor and not others) or (
        isinstance(first, fx.Proxy) and (isinstance(others, fx.Proxy) or not others)
    ):
        return add_noise(first, False)
    sample = (first, *others) if others else first
    if isinstance(sample, Tensor):
        return _transform_image(add_noise, sample) if _select_images([sample])[0] else sample
    leaves: list[Any] = []
    _map_leaves(leaves.append, sample)
    pairs = zip(leaves, _select_images(leaves), strict=True)
    results = iter([_transform_image(add_noise, leaf) if is_image else leaf for leaf, is_image in pairs])
    return _map_leaves(lambda _: next(results), sample)
