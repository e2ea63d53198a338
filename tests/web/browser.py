"""The machine's own Chromium, headless and kept off the network, and ways to read the page."""

import contextlib
import shutil

from playwright.sync_api import expect, sync_playwright

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
DESKTOP = {"width": 1440, "height": 900}
PHONE = {"width": 390, "height": 844}


@contextlib.contextmanager
def chromium():
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS) as browser,
    ):
        yield browser


def show(page, server, choices=""):
    """Opens a view by what follows the # of its address, and waits until all of it has come."""
    page.goto(f"{server.url}#{choices}")
    # The browser announces the new address in a later task, which this frame comes after.
    page.evaluate("new Promise(requestAnimationFrame)")
    expect(page.locator("#freshness")).to_have_text("Live")
    expect(page.locator("main")).not_to_have_attribute("aria-busy", "true")


def names(page, card):
    """The first cell of each row of a card's table."""
    return page.locator(f"#{card} tbody th")


def fact(page, name):
    return page.locator(f"dt:text-is('{name}') + dd")
