"""Using a page in Chromium, with a real mouse and keyboard."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
DESKTOP, PHONE = 1300, 390


@contextmanager
def browsing(path, width=DESKTOP):
    """A page, offline. It must raise no error, break no rule of its own policy, and open no alert."""
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    problems = []
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as browser:
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
        page.set_default_timeout(20_000)
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("dialog", lambda dialog: problems.append(dialog.message))
        page.on("console", lambda message: problems.append(message.text) if message.type == "error" else None)
        page.goto(path.as_uri())
        yield page
    assert problems == []


def pixel(page, canvas, x, y):
    return page.locator(canvas).first.evaluate(f"own => [...own.getContext('2d').getImageData({x}, {y}, 1, 1).data]")[
        :3
    ]


def overflows(page):
    """Whether the page or an open dialog scrolls sideways."""
    boxes = "[document.documentElement, ...document.querySelectorAll('dialog[open]')]"
    return page.evaluate(f"{boxes}.some(box => box.scrollWidth > box.clientWidth)")


def tab_to(page, selector, key="Tab"):
    """Press Tab until an element has the focus."""
    for _ in range(300):
        page.keyboard.press(key)
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return
    pytest.fail(f"Tab never reaches {selector}")
