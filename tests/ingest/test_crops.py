import numpy as np
import pytest
from sample_files import HEIGHT, WIDTH, codes, disc, mammogram

from mammo_ray.imaging.breast import crop_breast
from mammo_ray.imaging.cells import find_cells
from mammo_ray.imaging.lesion import Box, crop_lesion, outline_of_mask
from mammo_ray.imaging.scan import ImageError

CLEAN = mammogram()


def breast_of(values, spacing=None):
    return crop_breast(codes(np.clip(values, 0, 1), 16), spacing)


def test_breast_is_cropped_and_its_intensity_leaves_air_out():
    picture, intensity = breast_of(CLEAN)
    assert picture.pixels.shape == pytest.approx((0.84 * HEIGHT + 11, 0.7 * WIDTH + 5), abs=3)
    assert intensity == pytest.approx(CLEAN[CLEAN > 0].mean(), abs=0.005)


def test_labels_film_edges_and_grey_air_do_not_change_the_crop():
    film = np.maximum(CLEAN, np.random.default_rng(0).normal(0.1, 0.004, CLEAN.shape))
    film[18:30, 92:112] = film[:4] = film[-4:] = film[:, -5:] = 1
    picture, _ = breast_of(film)
    assert picture.pixels.shape == pytest.approx(breast_of(CLEAN)[0].pixels.shape, abs=3)
    assert picture.pixels.max() < 0.96 * 65535


def test_blank_image_is_refused_and_one_without_a_breast_is_kept_whole():
    with pytest.raises(ImageError, match="blank"):
        breast_of(np.full((50, 40), 0.3))
    assert breast_of(disc() * 0.9)[0].pixels.shape == (HEIGHT, WIDTH)


def test_a_breast_keeps_its_own_pixels_down_to_a_tenth_of_a_millimetre():
    shape = breast_of(CLEAN)[0].pixels.shape
    coarse, _ = breast_of(CLEAN, (0.2, 0.4))
    assert (coarse.pixels.shape, coarse.spacing_mm, coarse.pixel_aspect) == (shape, 0.2, 2)
    fine, _ = breast_of(np.kron(CLEAN, np.ones((16, 16))), (0.05, 0.05))
    assert fine.pixels.shape == pytest.approx(np.multiply(shape, 8), rel=0.03)
    assert fine.spacing_mm == pytest.approx(0.1, rel=1e-3)


@pytest.mark.parametrize(
    ("spacing", "side", "pixels"),
    [
        (None, 20, 80),
        ((0.5, 0.5), 20, 128),
        ((0.25, 0.4), 20, 256),
        ((0.07, 0.07), 20, 640),
        (None, 333, 640),
    ],
)
def test_lesion_is_centred_to_a_fraction_of_a_pixel(spacing, side, pixels):
    rows, columns = np.ogrid[:500, :400]
    x, y = 190.3, 261.8
    blob = np.exp(-((columns + 0.5 - x) ** 2 + (rows + 0.5 - y) ** 2) / 50)
    picture = crop_lesion(codes(blob, 16), Box(x - side / 2, y - side / 2, side, side), spacing)
    assert picture.pixels.shape == (pixels, pixels)
    for axis in (0, 1):
        centre = np.average(np.arange(pixels) + 0.5, weights=picture.pixels.sum(axis))
        assert centre == pytest.approx(pixels / 2, abs=0.02)
    if spacing:
        assert picture.lesion_width * picture.spacing_mm == pytest.approx(side * spacing[0])
        assert picture.lesion_height * picture.spacing_mm == pytest.approx(side * spacing[1])


def test_lesion_is_black_past_the_edge():
    picture = crop_lesion(np.full((100, 100), 1000, np.uint16), Box(0, 0, 10, 10), None)
    expected = np.zeros((40, 40))
    expected[15:, 15:] = 1000
    np.testing.assert_array_equal(picture.pixels, expected)


def test_shrinking_averages_instead_of_sampling():
    stripes = np.tile(np.array([0, 60000], np.uint16), (2000, 1000))
    picture = crop_lesion(stripes, Box(840, 840, 320, 320), None)
    assert set(picture.pixels.ravel()) == {30000}


def test_mask_gives_the_box_without_its_specks():
    mask = disc()
    mask[200, 140] = True
    assert Box.around(outline_of_mask(codes(mask, 16), WIDTH, HEIGHT)) == (37, 62, 17, 17)


@pytest.mark.parametrize(
    ("mask", "reason"),
    [(CLEAN * 0, "no pixel"), (CLEAN, "must be black"), (CLEAN / 10 + 0.9, "must be black")],
)
def test_unusable_masks(mask, reason):
    with pytest.raises(ImageError, match=reason):
        outline_of_mask(codes(mask, 16), WIDTH, HEIGHT)


def test_cells_are_found_and_debris_is_not():
    shape = (120, 160)
    field = (
        0.5 + 0.1 * disc(shape, 40, 40, 10) - 0.1 * disc(shape, 110, 80, 10) + 0.1 * disc(shape, 120, 20, 2)
    )
    squares = find_cells(codes(field + np.random.default_rng(0).normal(0, 0.01, shape), 16), 12)
    centres = [(x + side / 2, y + side / 2) for x, y, side in squares]
    np.testing.assert_allclose(centres, [(40, 40), (110, 80)], atol=6)
