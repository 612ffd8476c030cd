import shutil
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import serving

CHROMIUM = shutil.which("chromium")
MARKUP = "<img src=x id=planted> **hello** ${1+1} {{value}} there."


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")
def test_two_users_get_their_own_words_and_text_stays_text(tmp_path):
    expect.set_options(timeout=60_000)
    command = (sys.executable, "-m", "atom_hf", "playground")
    with serving(*command, health="/") as address, sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM)
        pages = {words: browser.new_page() for words in ("walrus, lantern", "violin, puddle")}
        for words, page in pages.items():
            page.route(lambda url: not url.startswith(address), lambda route: route.abort())
            page.goto(address)
            page.get_by_label("Words").fill(words)
        page.get_by_label("Sentence").fill(MARKUP)
        for page in pages.values():
            page.get_by_role("button", name="Write", exact=True).click()
        for words, page in pages.items():
            expect(page.get_by_label("Details")).not_to_have_value("")
            for word in words.split(", "):
                expect(page.locator("#story mark", has_text=word).first).to_be_visible()
            page.screenshot(path=tmp_path / f"{word}.png")
        expect(page.locator("#story")).to_contain_text(MARKUP)
        expect(page.locator("#story")).not_to_contain_text("walrus")

        page.get_by_label("Sentence").fill(f"Summary: {MARKUP}")
        page.get_by_role("button", name="Write", exact=True).click()
        expect(page.locator(".toast-body")).to_contain_text(MARKUP)
        assert page.locator("#planted").count() == 0

        page.get_by_role("tab", name="Continue a text").click()
        page.get_by_role("button", name="Continue", exact=True).click()
        text = page.get_by_label("Text", exact=True)
        expect(text).not_to_have_value("")
        assert text.input_value().startswith("Once upon a time")
        page.screenshot(path=tmp_path / "continue.png")
