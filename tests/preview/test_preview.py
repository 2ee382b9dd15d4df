import re
import shutil

import numpy as np
import pytest
from PIL import Image

import dicomprep as dp
from dicomprep.preview.page import cache_page
from tests.browser import use
from tests.builders import SAMPLES, cached, ct_slice, dicom
from tests.common import cli, noise, write

HOSTILE = "\"'><img src=x onerror=alert(1)><script>alert(2)<"


def test_the_page_in_a_browser(tmp_path):
    source = shutil.copytree(SAMPLES, tmp_path / "in")
    write(source / f"z{HOSTILE}", dicom(noise(0), Modality=HOSTILE, WindowCenter=-9, WindowWidth=2))
    write(source / f"{HOSTILE}cut.dcm", dicom(noise(0))[:-9])
    cache = cached(source, tmp_path / "cache")
    masks = dp.join_masks(cache, np.ones((1, 1, 16, 16), bool), [HOSTILE], rows=[18])
    dp.write_preview(cache, tmp_path / "page.html", labels={HOSTILE: masks})
    steps = """
      seen.start = [visible("#grid figure").length, one("#grid figure").dataset.flags, all("script").length];
      seen.images = [all("img").every((image) => image.src.startsWith("data:")), one("#grid img").naturalWidth];
      seen.text = [page.body.textContent.includes("<script>alert(2)<"), page.body.textContent.includes("cut.dcm")];
      seen.slice = one(".slices output").textContent;
      set("#modality", "CT", "change");
      seen.ct = visible("#grid figure").length;
      set("#modality", "", "change");
      set("#flag", "blank", "change");
      seen.blank = visible("#grid figure").length;
      one("#grid figure").click();
      seen.zoomed = one("#zoom").open;"""
    assert use(tmp_path / "page.html", steps) == {
        "start": [29, "blank", 1],
        "images": [True, 16],
        "text": [True, True],
        "slice": f"Slice 3 of 12, row 18; {HOSTILE}: {HOSTILE}",
        "ct": 12,
        "blank": 1,
        "zoomed": True,
    }


def test_a_series_in_a_browser(tmp_path):
    """A cube of 60 mm, stored as coronal slices from back to front. Its left, front, upper eighth is 200 HU."""
    for place in range(20):
        units = np.zeros((30, 30), np.uint16)
        units[:15, 15:] = 200 * (place >= 10)
        where = {"ImagePositionPatient": [-29, 28.5 - 3 * place, 29], "ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}
        write(tmp_path / f"in/{place:02d}", ct_slice(units, place, PixelSpacing=[2, 2], RescaleIntercept=0, **where))
    cache = cached(tmp_path / "in", tmp_path / "cache", dp.Recipe(30, window="hu"))
    assert cli("preview", cache.path, "-o", tmp_path / "page.html", "--window", "100,400").returncode == 0
    steps = """
      const corners = (panel) => [[40, 40], [260, 40], [40, 260], [260, 260]].map(([x, y]) => pixel(panel, x, y)[0]);
      const planes = () => ["axial", "coronal", "sagittal"].map(corners);
      set(".slices input", 9, "input");
      seen.slices = [pixel("slices", 20, 5)[0]];
      one(".slices canvas").dispatchEvent(new WheelEvent("wheel", { deltaY: 100 }));
      seen.slices.push(pixel("slices", 20, 5)[0], one(".slices output").textContent);
      set(".axial input", 15, "input");
      const box = one(".axial canvas").getBoundingClientRect();
      const click = { clientX: box.left + 0.75 * box.width, clientY: box.top + 0.25 * box.height };
      one(".axial canvas").dispatchEvent(new MouseEvent("click", click));
      seen.planes = planes();
      seen.readout = one(".axial output").textContent;
      set("#window", "40,80", "change");
      seen.brain = corners("axial");"""
    dark = round(255 * 100 / 400)
    bright = round(255 * 300 / 400)
    assert use(tmp_path / "page.html", steps) == {
        "slices": [bright, dark, "Slice 11 of 20, row 9"],
        "planes": [[dark, bright, dark, dark], [dark, bright, dark, dark], [bright, dark, dark, dark]],
        "readout": "axial, z = 15.0 mm, 200 HU",
        "brain": [0, 255, 0, 0],
    }


def test_masks_boxes_and_labels_are_shown(tmp_path):
    cache = cached(SAMPLES / "chest/01.dcm", tmp_path / "out", dp.Recipe(fit="stretch"))
    table = write(tmp_path / "table.csv", b"path,finding,x,y,w,h\n01.dcm,a mass,20,64,40,32\n")
    mask = np.zeros((1, 1, 224, 224), bool)
    mask[..., 100:120, 150:180] = True
    dp.join_masks(cache, mask, ["heart"]).save(tmp_path / "masks.npz")
    options = ["--labels", table, "--target", "finding", "--boxes", table, "--box-columns", "x,y,w,h"]
    for name in ("sheet.png", "page.html"):
        result = cli("preview", cache.path, "-o", tmp_path / name, "--masks", tmp_path / "masks.npz", *options)
        assert result.returncode == 0, result.stderr
    assert re.findall('class="label">(.*?)<', (tmp_path / "page.html").read_text()) == [
        "finding: a mass",
        "masks: heart",
        "boxes: box",
    ]
    tile = np.asarray(Image.open(tmp_path / "sheet.png"))[36:260, 10:234].astype(int)
    expected = mask[0, 0].copy()
    expected[56:84, 20:60] = True  # 256 rows became 224
    expected[57:83, 21:59] = False
    assert np.array_equal(tile[..., 0] != tile[..., 2], expected)
    assert np.array_equal(tile[~expected][:, 0], cache[0][~expected])


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--window", "lung"], "windowed already"), (["--target", "a"], "--labels"), (["--boxes", "a"], "--box-columns")],
)
def test_options_that_cannot_work_are_refused(samples, tmp_path, options, message):
    result = cli("preview", samples.path, "-o", tmp_path / "a.png", *options)
    assert result.returncode == 2 and message in result.stderr


def test_a_large_cache_is_sampled_and_says_so_with_the_odd_one_first(tmp_path):
    frames = noise(0, (700, 224, 224), 256, np.uint8)  # noise makes the largest thumbnails
    frames[555] //= 4
    page = cache_page(cached(write(tmp_path / "a", dicom(frames)), tmp_path / "out", dp.Recipe(window="full")), 700)
    assert len(page.encode()) < 15e6
    assert re.search(r"This is a sample: \d+ of 700 images", page)
    assert re.search(r'<figure data-flags="(.*?)".*?Row (\d+)', page, re.DOTALL).groups() == ("outlier", "555")


def test_a_cache_without_images_still_shows_its_skips(tmp_path):
    assert "not-dicom" in cache_page(cached(write(tmp_path / "a", b"?"), tmp_path / "out"), 9)


def test_the_contact_sheet_shows_the_planes(tmp_path):
    cache = cached(SAMPLES / "ct/05.dcm", tmp_path / "out", dp.Recipe())
    assert cli("preview", cache.path, "-o", tmp_path / "sheet.png").returncode == 0
    assert np.array_equal(np.asarray(Image.open(tmp_path / "sheet.png"))[36:260, 10:234, 0], cache[0])


def test_recipes_side_by_side(tmp_path):
    bone = write(tmp_path / "bone.toml", b'window = "bone"')
    arguments = ["preview", SAMPLES / "ct/05.dcm", "--recipe", "ct-brain", "--recipe", bone, "-o"]
    assert cli(*arguments, tmp_path / "a.png").returncode == cli(*arguments, tmp_path / "a.html").returncode == 0
    sheet = np.asarray(Image.open(tmp_path / "a.png"))[36:260, :, 0]
    for left, recipe in ((10, "ct-brain"), (244, bone)):
        assert np.array_equal(sheet[:, left : left + 224], dp.preprocess(SAMPLES / "ct/05.dcm", recipe)[0])
    assert (tmp_path / "a.html").read_text().count("<img") == 2
