import imagecodecs
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

import dicomprep as dp
from tests.builders import cached, reasons
from tests.common import noise

FULL = dp.Recipe((24, 20), "stretch", "uint16", "full")


@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize(("dtype", "top", "factor"), [("u1", 256, 257), ("u2", 65536, 1)])
def test_lossless_pictures_keep_their_depth(tmp_path, suffix, dtype, top, factor):
    pixels = noise(0, top=top, dtype=dtype)
    Image.fromarray(pixels).save(tmp_path / "no suffix", suffix)
    assert np.array_equal(dp.preprocess(tmp_path / "no suffix", FULL, formats=suffix)[0], pixels.astype(int) * factor)


def test_sixteen_bit_colour_png():
    pixels = noise(0, (24, 20, 3), 65536)
    planes = dp.preprocess(bytes(imagecodecs.png_encode(pixels)), FULL, formats="png")
    assert np.abs(planes[0] - pixels @ [0.299, 0.587, 0.114]).max() < 0.55


def test_tiff_pages_are_frames(tmp_path):
    pages = noise(0, (3, 24, 20))
    Image.fromarray(pages[0]).save(tmp_path / "a.tif", save_all=True, append_images=map(Image.fromarray, pages[1:]))
    assert np.array_equal(dp.preprocess(tmp_path / "a.tif", FULL, formats="tif"), pages)


def test_jpeg_is_turned_as_exif_says_and_refused_when_cut(tmp_path):
    pixels = np.tile(np.arange(0, 240, 10, dtype=np.uint8), (20, 1))
    exif = Image.Exif()
    exif[0x0112] = 6  # a quarter turn clockwise
    Image.fromarray(pixels).save(tmp_path / "a.jpg", quality=100, exif=exif)
    assert np.abs(dp.preprocess(tmp_path / "a.jpg", FULL, formats="jpg")[0] / 257 - np.rot90(pixels, -1)).max() <= 1
    data = bytes(imagecodecs.jpeg8_encode(noise(0, (64, 64), 256, np.uint8)))
    for cut in (data[:1500], data[:1500] + b"\xff\xd9"):
        with pytest.raises(dp.DicomprepError, match="truncated"):
            dp.preprocess(cut, formats="jpeg")


@pytest.mark.parametrize("suffix", ["nii", "nii.gz", "nrrd", "nhdr", "mha", "mhd"])
def test_volumes_become_stacks(tmp_path, suffix):
    voxels = noise(0, (5, 24, 20), dtype=np.int16) - 1000
    volume = sitk.GetImageFromArray(voxels)
    volume.SetSpacing((0.5, 0.5, 3))
    (tmp_path / "in").mkdir()
    sitk.WriteImage(volume, tmp_path / "in" / f"v.{suffix}")
    cache = cached(tmp_path / "in", tmp_path / "out", dp.Recipe((24, 20), window="hu"), formats="all")
    (stack,) = cache.stacks()
    assert np.array_equal(dp.to_hu(cache.volume(stack)), voxels)
    assert (stack.spacing, stack.pixel_spacing) == (3, (0.5, 0.5))


@pytest.mark.parametrize("suffix", ["nii", "nii.gz", "nrrd", "mha"])
def test_a_cut_volume_is_an_error(tmp_path, suffix):
    path = tmp_path / f"v.{suffix}"
    sitk.WriteImage(sitk.GetImageFromArray(noise(0, (5, 24, 20))), path)
    path.write_bytes(path.read_bytes()[:-900])
    with pytest.raises(dp.DicomprepError):
        dp.preprocess(path, formats="all")


def test_a_header_cannot_point_outside_its_folder(tmp_path):
    (tmp_path / "other.raw").write_bytes(bytes(4))
    (tmp_path / "in").mkdir()
    header = "ObjectType = Image\nNDims = 2\nDimSize = 2 2\nElementType = MET_UCHAR\nElementDataFile = ../other.raw\n"
    (tmp_path / "in/v.mhd").write_text(header)
    with pytest.raises(dp.DicomprepError, match="beside"):
        dp.preprocess(tmp_path / "in/v.mhd", formats="all")


def test_other_formats_are_passed_over_until_asked_for(tmp_path):
    Image.fromarray(noise(0)).save(tmp_path / "a.png")
    assert "--formats" in str(dp.ingest(tmp_path / "a.png", tmp_path / "out", dp.Recipe(16)))
    assert reasons(dp.Cache(tmp_path / "out")) == {"a.png": "other-format"}
    cache = cached(tmp_path / "a.png", tmp_path / "out", formats="png")
    assert (len(cache), reasons(cache)) == (1, {})
