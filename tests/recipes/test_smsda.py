import pytest
import torch

import fastdenoise.functional as FD
from fastdenoise import denoise
from fastdenoise.data.crops import CropSampler
from fastdenoise.data.datasets import open_image_set
from fastdenoise.models.autoencoder import AutoEncoderLayer, StackedAutoEncoder
from fastdenoise.recipes.smsda import SMSDA
from fastdenoise.training.trainer import train
from tests.recipes.support import held_out_photo, psnr, quiet, training_photos


def create_small_recipe(sampled=False, greedy_share=0.3):
    model = StackedAutoEncoder(patch=6, widths=(96, 96))
    return SMSDA(model, CropSampler(open_image_set(training_photos()), 18), 25, sampled, greedy_share)


@pytest.mark.parametrize(("steps", "tolerances"), [(0, (0.05, 0.3)), (400, (0.15, 0.3))])
@torch.no_grad()
def test_the_marginalized_loss_matches_sampling_before_and_after_training(steps, tolerances):
    """It is a first-order estimate, and training favours weights for which it reads low."""
    recipe = create_small_recipe(greedy_share=1)
    if steps:
        train(recipe, quiet(steps))
    patches = torch.cat([recipe.sample_patches() for _ in range(40)])
    for depth, tolerance in enumerate(tolerances):
        marginalized, sampled = (
            recipe.compute_layer_error(depth, patches, sampled)[0].item() for sampled in (False, True)
        )
        assert marginalized == pytest.approx(sampled, rel=tolerance)


def test_the_penalty_is_the_noise_carried_through_the_jacobian():
    layer, clean = AutoEncoderLayer(5, 9).double(), torch.randn(7, 5, dtype=torch.float64)
    root = torch.randn(5, 5, dtype=torch.float64)
    jacobians = torch.vmap(torch.func.jacrev(lambda x: layer.decoder(layer.encode(x))))(clean)
    penalty = layer.compute_marginalized_error(clean, root @ root.T)[0] - layer.compute_error(clean, clean)[0]
    torch.testing.assert_close(penalty, (jacobians @ root).square().sum() / 14)


@pytest.mark.parametrize("sampled", [False, True])
def test_psnr_rises_on_a_held_out_photo(sampled):
    recipe, clean = create_small_recipe(sampled), held_out_photo()[1:2]
    train(recipe, quiet(400))
    noisy = FD.gaussian_noise(clean, 25 / 255)
    assert psnr(denoise(noisy, recipe.model), clean) > psnr(noisy, clean) + 7
