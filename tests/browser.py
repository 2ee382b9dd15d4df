"""Using a page in Chromium, as a person would."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
FLAGS += " disable-sync allow-file-access-from-files dump-dom virtual-time-budget=600000"
#: Loads the page in a frame, waits for its viewers, and writes down what the steps return.
DRIVER = """<iframe src="PAGE" width="1300" height="3000"></iframe><pre id="seen"></pre><script>
onload = async () => {
  const page = frames[0].document, all = (selector) => [...page.querySelectorAll(selector)];
  const one = (selector) => page.querySelector(selector);
  const visible = (selector) => all(selector).filter((element) => element.offsetParent);
  const set = (selector, value, event) => Object.assign(one(selector), { value }).dispatchEvent(new Event(event));
  const pixel = (panel, x, y) => one(`.${panel} canvas`).getContext("2d").getImageData(x, y, 1, 1).data;
  while (one(".stack:not(.ready)")) await fetch(location.href).catch(() => null);
  const seen = {};
  try { STEPS } catch (error) { seen.error = error.stack; }
  document.getElementById("seen").textContent = JSON.stringify(seen);
};</script>"""


def use(page, steps):
    """Run JavaScript `steps` beside the page, and return the object `seen` that they fill."""
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    driver = page.with_name("driver.html")
    driver.write_text(DRIVER.replace("PAGE", page.name).replace("STEPS", steps))
    flags = [*FLAGS.split(), *["no-sandbox"] * (os.geteuid() == 0), f"user-data-dir={page.parent / 'profile'}"]
    command = [CHROMIUM, *(f"--{flag}" for flag in flags), driver.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    return json.loads(html.unescape(re.search('id="seen">(.*?)<', dom)[1]))
