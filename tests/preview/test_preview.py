import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

import dicomprep as dp
from dicomprep.preview.page import cache_page
from tests.builders import SAMPLES, cached, cli, dicom, noise, write

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
HOSTILE = "\"'><img src=x onerror=alert(1)><script>alert(2)<"
#: A page that loads the preview in a frame, uses it as a person would, and writes down what it sees.
DRIVER = """<iframe src="page.html" width="1200" height="3000"></iframe><pre id="seen"></pre><script>
onload = () => {
  const page = frames[0].document, all = (selector) => [...page.querySelectorAll(selector)];
  const visible = (selector) => all(selector).filter((element) => element.offsetParent);
  const set = (control, value, event) => { control.value = value; control.dispatchEvent(new Event(event)); };
  const seen = [visible("#grid figure").length, all("#grid figure")[0].dataset.flags, all("script").length];
  seen.push(all("img").every((image) => image.src.startsWith("data:")), all("#grid img")[0].naturalWidth);
  seen.push(page.body.textContent.includes("<script>alert(2)<"), page.body.textContent.includes("cut.dcm"));
  set(page.getElementById("modality"), "CT", "change");
  seen.push(visible("#grid figure").length);
  set(page.getElementById("modality"), "", "change");
  set(page.getElementById("flag"), "blank", "change");
  seen.push(visible("#grid figure").length);
  set(all(".stack input")[0], 2, "input");
  seen.push(visible(".stack img").map((image) => image.alt).join());
  all("#grid figure")[0].click();
  seen.push(page.getElementById("zoom").open);
  document.getElementById("seen").textContent = seen.join("|");
};</script>"""


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_the_page_in_a_browser(tmp_path):
    source = shutil.copytree(SAMPLES, tmp_path / "in")
    write(source / f"z{HOSTILE}", dicom(noise(0), Modality=HOSTILE, WindowCenter=-9, WindowWidth=2))
    write(source / f"{HOSTILE}cut.dcm", dicom(noise(0))[:-9])
    assert cli("preview", cached(source, tmp_path / "cache").path, "-o", tmp_path / "page.html").returncode == 0
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = [CHROMIUM, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    driver = write(tmp_path / "driver.html", DRIVER.encode())
    dom = subprocess.run([*command, driver.as_uri()], capture_output=True, text=True, timeout=90).stdout
    assert re.search('id="seen">(.*?)<', dom)[1] == "29|blank|1|true|16|true|true|12|1|Slice 3 of 12, row 18|true"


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
