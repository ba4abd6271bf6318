import math

import pytest
import torch

from fastdenoise.ohem import (
    OHEMCrossEntropyLoss,
    PatchOHEMLoss,
    hardest_crops,
    ohem_cross_entropy,
    ohem_loss,
    patch_loss,
    patch_ohem_loss,
    select_hard_rois,
)

IMAGES = torch.zeros(2, 3, 8, 8)
LABELS = torch.zeros(2, 8, 8, dtype=torch.int64)
TRAINABLE = torch.ones((), requires_grad=True)

BAD_RULES = [
    ({"ratio": 0}, ValueError, r"ratio must be in \(0, 1\], got 0"),
    ({"ratio": 1.5}, ValueError, "ratio.*1.5"),
    ({"ratio": math.nan}, ValueError, "ratio.*nan"),
    ({"ratio": "0.5"}, TypeError, "ratio.*'0.5'"),
    ({"min_kept": -1}, ValueError, "min_kept.*-1"),
    ({"min_kept": 2.5}, TypeError, "min_kept.*2.5"),
    ({"loss_threshold": math.nan}, ValueError, "loss_threshold.*nan"),
]
BAD_PATCH_SETTINGS = [
    ({"patch_size": 0}, ValueError, "patch_size.*0"),
    ({"patch_size": 2**70}, ValueError, "patch_size.*1180591620717411303424"),
    ({"patch_size": 4.0}, TypeError, "patch_size.*4.0"),
    ({"patch_size": (1, 2, 3, 4)}, ValueError, r"patch_size.*\(1, 2, 3, 4\)"),
    ({"stride": (4, 17)}, ValueError, r"stride must not exceed patch_size, 16, got \(4, 17\)"),
    ({"loss": "l3"}, ValueError, "loss.*'l3'"),
    ({"loss": "l0"}, ValueError, "exponent"),
    ({"loss_parameter": 0.5}, ValueError, "'l1' takes no loss_parameter"),
    ({"loss": "huber", "loss_parameter": 0}, ValueError, "loss_parameter.*got 0"),
    ({"loss": "l0", "loss_parameter": torch.ones(2)}, ValueError, r"loss_parameter.*\(2,\)"),
]
BAD_IMAGES = [
    ({"input": IMAGES[0], "target": IMAGES[0]}, ValueError, r"input.*\(3, 8, 8\)"),
    ({"input": IMAGES.byte()}, TypeError, "input.*uint8"),
    ({"input": IMAGES.to_sparse()}, TypeError, "input.*sparse"),
    ({"target": IMAGES[:, :1]}, ValueError, r"target.*\(2, 1, 8, 8\)"),
    ({"target": 0.0}, TypeError, "target.*float"),
    ({"target": IMAGES.to("meta")}, ValueError, "target.*meta"),
    ({"mask": IMAGES.long()}, TypeError, "mask.*int64"),
    ({"mask": TRAINABLE}, ValueError, "mask gets no gradient"),
    ({"patch_size": (2, 4, 4)}, ValueError, r"patch_size.*2 spatial axes, got \(2, 4, 4\)"),
    ({"input": IMAGES[None], "target": IMAGES[None], "stride": (4, 4)}, ValueError, r"stride.*3 spatial axes"),
    ({"mask": LABELS.bool()}, ValueError, r"mask.*\(2, 8, 8\)"),
    ({"mask": IMAGES.bool().to("meta")}, ValueError, "mask.*meta"),
    ({"loss": "l0", "loss_parameter": TRAINABLE}, ValueError, "loss_parameter gets no gradient"),
]
BAD_IOU = ({"nms_iou": 1.5}, ValueError, "nms_iou.*1.5")


def refusals(*cases):
    return pytest.mark.parametrize(("arguments", "error", "message"), cases, ids=[case[2] for case in cases])


@refusals(*BAD_PATCH_SETTINGS, *BAD_IMAGES)
@pytest.mark.parametrize("function", [patch_loss, patch_ohem_loss])
def test_patch_arguments(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(**{"input": IMAGES, "target": IMAGES} | arguments)


@refusals(
    *BAD_RULES,
    BAD_IOU,
    ({"score_offset": torch.ones(2, 2, 2)}, ValueError, r"score_offset must broadcast to \(2, 1, 1\)"),
    ({"score_offset": TRAINABLE}, ValueError, "score_offset gets no gradient"),
)
def test_mining_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        patch_ohem_loss(IMAGES, IMAGES, **arguments)


@refusals(
    *BAD_RULES,
    ({"input": torch.zeros(3)}, ValueError, r"input.*\(3,\)"),
    ({"input": IMAGES[:, :0]}, ValueError, "at least one class"),
    ({"target": LABELS.float()}, TypeError, "target.*float32"),
    ({"target": IMAGES.long()}, ValueError, r"target.*\(2, 3, 8, 8\)"),
    ({"label_smoothing": 1.5}, ValueError, "label_smoothing.*1.5"),
    ({"target": LABELS.to("meta")}, ValueError, "target.*meta"),
    ({"weight": torch.ones(4)}, ValueError, r"weight.*\(4,\)"),
    ({"weight": TRAINABLE.expand(3)}, ValueError, "weight gets no gradient"),
    ({"ignore_index": None}, TypeError, "ignore_index.*None"),
)
def test_cross_entropy_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        ohem_cross_entropy(**{"input": IMAGES, "target": LABELS} | arguments)


@refusals(
    ({"source": IMAGES[:1]}, ValueError, r"source.*\(1, 3, 8, 8\)"),
    ({"source": IMAGES[..., :3]}, ValueError, r"source.*divide.*\(2, 3, 8, 3\)"),
    ({"source": IMAGES.repeat(1, 1, 2, 2)}, ValueError, r"source.*\(2, 3, 16, 16\)"),
    ({"margin": -1}, ValueError, "margin.*-1"),
    ({"loss_threshold": 0.5}, TypeError, "'loss_threshold'"),
)
def test_crop_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        hardest_crops(**{"source": IMAGES, "prediction": IMAGES, "target": IMAGES} | arguments)


@refusals(
    *BAD_RULES,
    ({"losses": LABELS}, TypeError, "losses.*int64"),
    ({"losses": torch.ones(()), "per_image": True}, ValueError, r"per_image.*\(\)"),
    ({"mask": IMAGES}, TypeError, "mask.*float32"),
    ({"mask": LABELS.bool()}, ValueError, r"mask.*\(2, 8, 8\)"),
    ({"score_offset": torch.ones(3)}, ValueError, r"score_offset.*\(3,\)"),
    ({"score_offset": TRAINABLE}, ValueError, "score_offset gets no gradient"),
)
def test_ohem_loss_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        ohem_loss(**{"losses": IMAGES} | arguments)


@refusals(
    BAD_IOU,
    ({"losses": torch.ones(3, 1)}, ValueError, r"losses.*\(3, 1\)"),
    ({"boxes": torch.ones(3, 5)}, ValueError, r"boxes must have shape \(3, 4\), got \(3, 5\)"),
    ({"boxes": torch.ones(3, 4, device="meta")}, ValueError, "boxes.*meta"),
    ({"image_indices": torch.ones(3)}, TypeError, "image_indices.*float32"),
    ({"image_indices": torch.arange(2)}, ValueError, r"image_indices.*\(2,\)"),
    ({"rois_per_image": 0}, ValueError, "rois_per_image.*0"),
)
def test_region_arguments(arguments, error, message):
    valid = {"losses": torch.ones(3), "boxes": torch.ones(3, 4), "image_indices": torch.arange(3)}
    with pytest.raises(error, match=message):
        select_hard_rois(**valid | arguments)


@refusals(*BAD_RULES, *BAD_PATCH_SETTINGS, BAD_IOU)
def test_the_patch_module_refuses_bad_settings_at_once(arguments, error, message):
    with pytest.raises(error, match=message):
        PatchOHEMLoss(**arguments)


@refusals(*BAD_RULES, ({"weight": [1.0]}, TypeError, "weight.*list"))
def test_the_pixel_module_refuses_bad_settings_at_once(arguments, error, message):
    with pytest.raises(error, match=message):
        OHEMCrossEntropyLoss(**arguments)


@pytest.mark.parametrize("loss", ["huber", "charbonnier", "l0", "relative_l2"])
@pytest.mark.parametrize("parameter", [-1.0, float("nan")])
def test_a_negative_parameter_in_a_tensor_gives_nan(backend, loss, parameter):
    x, target = torch.rand(2, 1, 3, 8, 8, device=backend.device)
    result = patch_ohem_loss(x.requires_grad_(), target, 4, 1, loss=loss, loss_parameter=x.new_tensor(parameter))
    assert result.isnan()
    assert torch.autograd.grad(result, x)[0].isnan().all()
