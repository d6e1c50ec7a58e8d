import numpy as np
import pytest
import torch

from mammo_ray.imaging.picture import Picture
from mammo_ray.imaging.preparation import prepare
from mammo_ray.settings import Augment, Input, Training
from mammo_ray.studies.loading import load_study
from mammo_ray.tasks import augment
from mammo_ray.tasks.augment import centre_crop, turned, warp
from mammo_ray.training.batches import BatchLoader, Examples

KEYS = np.arange(2000)


def draw(settings, keys, seed, epoch):
    examples = Examples(np.arange(len(keys)), keys, {})
    ((batch,),) = BatchLoader(examples.pictures, Training(batch_size=4000), seed).training(examples, epoch, 1)
    return augment.draw(settings, [batch.generators[index] for index in np.argsort(batch.pixels)])


def fills(values, low, high):
    slack = 0.01 * (high - low)
    return low - 1e-4 <= values.min() < low + slack and high - slack < values.max() <= high + 1e-4


def test_cbam_augmentation_has_the_papers_ranges():
    warps = draw(load_study("cbam").arms["both"].stages[0].augment, KEYS, 0, 0).warps.astype(float)
    mirrored = np.linalg.det(warps[:, :, :2]) < 0
    across, down = warps[:, :, 0] * np.where(mirrored, -1, 1)[:, None], warps[:, :, 1]
    rotation = np.degrees(np.arctan2(across[:, 1], across[:, 0]))
    zooms = np.linalg.norm(across, axis=1), np.linalg.norm(down, axis=1)

    assert fills(rotation, -40, 40)
    assert fills(np.degrees(np.arctan2(-down[:, 0], down[:, 1])) - rotation, -0.2, 0.2)
    assert all(fills(zoom, 0.8, 1.2) for zoom in zooms)
    assert abs(np.corrcoef(*zooms)[0, 1]) < 0.1
    assert fills(warps[:, :, 2] / 2, -0.2, 0.2)
    assert 0.45 < mirrored.mean() < 0.55


def test_draws_depend_on_seed_epoch_and_sample_but_not_on_the_batch():
    settings = Augment(rotation=30, shift=0.1)
    alone = draw(settings, KEYS[5:6], 1, 2).warps[0]
    assert np.array_equal(alone, draw(settings, KEYS[:9], 1, 2).warps[5])
    assert not np.array_equal(alone, draw(settings, KEYS[5:6], 1, 3).warps[0])
    assert not np.array_equal(alone, draw(settings, KEYS[5:6], 2, 2).warps[0])


def test_no_augmentation_is_the_scoring_view():
    grey = torch.rand(2, 1, 48, 48)
    warps = torch.from_numpy(draw(Augment(), KEYS[:2], 0, 0).warps)
    torch.testing.assert_close(warp(grey, warps, (32, 32)), centre_crop(grey, (32, 32)), atol=1e-4, rtol=0)


def test_the_fill_is_the_nearest_pixel():
    warps = torch.from_numpy(draw(Augment(rotation=45, shift=0.3), KEYS[:8], 0, 0).warps)
    torch.testing.assert_close(
        warp(torch.full((8, 1, 16, 16), 0.7), warps, (16, 16)), torch.full((8, 1, 16, 16), 0.7)
    )


def test_the_eight_views_differ():
    grey = torch.arange(9.0).view(1, 1, 3, 3)
    assert len({tuple(turned(grey, view).flatten().tolist()) for view in range(8)}) == 8


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (Input(size=64, context=2), 32),
        (Input(size=64, context=2, surround=1.5), 32),
        (Input(size=240, context=1.5), 160),
        (Input(size=224, window_mm=44.8, window_pixels=128), 100),
    ],
)
def test_a_lesion_is_centred_and_to_scale(settings, expected):
    pixels = np.zeros((400, 400), np.uint16)
    pixels[175:225, 150:250] = 60000
    window = prepare(Picture(pixels, spacing_mm=0.2, lesion_width=100, lesion_height=50), settings)
    rows, columns = np.nonzero(window > 30000)
    assert window.shape == settings.prepared_shape
    assert np.ptp(columns) + 1 == pytest.approx(expected, abs=1)
    assert [rows.mean(), columns.mean()] == pytest.approx([(len(window) - 1) / 2] * 2, abs=0.1)


def test_a_turn_in_an_oblong_keeps_a_disc_round():
    rows, columns = np.mgrid[:96, :48] + 0.5
    disc = torch.from_numpy(np.hypot(rows - 48, columns - 24) < 16).float().expand(8, 1, 96, 48)
    warps = torch.from_numpy(draw(Augment(rotation=90), KEYS[:8], 0, 0).warps)
    assert (warp(disc, warps, (96, 48)) - disc).abs().mean() < 0.01


def test_an_oblong_input_keeps_the_breasts_proportions_and_turns_it_to_one_side():
    rows, columns = np.mgrid[:300, :100]
    breast = np.where(np.hypot(rows - 150, columns - 40) < 30, 60000, 200 * (100 - columns)).astype(np.uint16)
    settings = Input(unit="image", size=(150, 80))
    left, right = (prepare(Picture(pixels), settings) for pixels in (breast, breast[:, ::-1].copy()))
    assert left.shape == (150, 80) and np.array_equal(left, right)
    assert not left[:, 50:].any() and left[:, :50].all()
    mass = left == 60000
    assert mass.any(axis=0).sum() == mass.any(axis=1).sum()
