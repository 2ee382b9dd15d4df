import numpy as np
import pytest
import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as F

import dicomprep as dp
from tests.common import noise

PLANES = noise(0, (16, 32, 32), 256, np.uint8)
UNIT = torch.from_numpy(PLANES)[:, None] / 255


def augmented(planes=PLANES, windows=None, **options):
    transform = dp.BatchTransform(0, 1, windows=windows, augment=dp.Augment(**options), seed=0)
    warp = transform.draw(len(planes), planes.shape[1:])
    return transform(planes, warp=warp), warp


def test_gamma():
    images, warp = augmented(gamma=0.5)
    assert 1 / 1.5 <= warp.gamma.min() < 1 < warp.gamma.max() <= 1.5
    torch.testing.assert_close(images, UNIT ** torch.tensor(warp.gamma).float()[:, None, None, None], atol=1e-4, rtol=0)


def test_noise_is_white_and_of_the_drawn_size():
    images, warp = augmented(np.full((4, 128, 128), 128, np.uint8), noise=0.1)
    added = images[:, 0].numpy() - 128 / 255
    assert added.std(axis=(1, 2)) == pytest.approx(warp.noise[:, 0], rel=0.03)
    for one, other in [(added[0], added[1]), (added[0, 1:], added[0, :-1]), (added[0, :, 1:], added[0, :, :-1])]:
        assert abs(np.corrcoef(one.ravel(), other.ravel())[0, 1]) < 0.03


def test_cutout():
    images, _ = augmented(np.full((40, 32, 32), 255, np.uint8), cutout=0.5, cutout_size=0.25)
    assert set((images == 0).sum((1, 2, 3)).tolist()) == {0, 64} and set(images.unique().tolist()) == {0, 1}


def test_window_jitter_is_another_window():
    planes = ((noise(0, (4, 8, 8), 400) + 900) * 8).astype(np.uint16)
    images, warp = augmented(planes, [(40, 400)], window_jitter=50)
    for plane, image, change in zip(planes, images, warp.windows, strict=True):
        centre, width = change + (40, 400)
        assert image[0].numpy() == pytest.approx(
            ((dp.to_hu(plane) - centre + 0.5) / (width - 1) + 0.5).clip(0, 1), abs=1e-5
        )


def test_shear_equals_torchvisions():
    images, warp = augmented(shear=20)
    for image, unit, angle in zip(images, UNIT, warp.shears, strict=True):
        errors = [
            (F.affine(unit, 0, [0, 0], 1, [sign * angle, 0], InterpolationMode.BILINEAR) - image).abs().max()
            for sign in (1, -1)
        ]
        assert min(errors) < 1e-4


def test_zooming_out_and_shifting_stay_in_their_bounds():
    _, warp = augmented(zoom_out=0.5, translate=0.1)
    sides = warp.boxes[:, 2:] - warp.boxes[:, :2]
    shifts = np.abs((warp.boxes[:, 2:] + warp.boxes[:, :2]) / 2 - 16) / sides
    assert sides.min() >= 32 and 40 < sides.max() <= 48 and 0.05 < shifts.max() <= 0.1


def test_the_elastic_warp_is_smooth_and_bounded():
    ramp = np.tile((np.arange(64) * 1000).astype(np.uint16), (8, 64, 1))
    shifts = (augmented(ramp, elastic=0.1)[0][:, 0].numpy() * 65535 - ramp)[:, 8:-8, 8:-8] / 1000
    assert 1 < np.abs(shifts).max() <= 6.4 and np.abs(np.diff(shifts)).max() < 0.8


def test_a_colour_picture_is_refused():
    with pytest.raises(dp.DicomprepError, match="colour picture"):
        dp.BatchTransform()(np.zeros((224, 224, 3), np.uint8))
