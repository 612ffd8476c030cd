import re
import shutil
from contextlib import contextmanager
from functools import partialmethod

import gradio as gr
import pytest
from playwright.sync_api import expect, sync_playwright

from atom_hf import load, playground
from atom_hf.playground import NO_STORIES, split_words
from atom_hf.prompt_formats import record_prompt_format
from tests.support import free_port

CHROMIUM = shutil.which("chromium")
MARKUP = "<img src=x id=planted> **hello** ${1+1} {{value}} there."


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs chromium on the PATH")
    expect.set_options(timeout=40_000)
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def start(cli, mini_by_default, monkeypatch):
    """Runs the command without blocking, and returns the page's address."""
    monkeypatch.setattr("atom_hf.stories.writing.CANDIDATES", 3)
    monkeypatch.setattr(playground, "FRAME_SECONDS", 0)
    monkeypatch.setattr(playground, "FRAME_CHARACTERS", 100)
    monkeypatch.setattr(
        gr.Blocks, "launch", partialmethod(gr.Blocks.launch, prevent_thread_lock=True)
    )

    def run(*flags):
        cli("playground", "--port", port := free_port(), *flags)
        return f"http://127.0.0.1:{port}"

    yield run
    gr.close_all()


def visit(browser, address):
    page = browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()
    page.route(lambda url: not url.startswith(address), lambda route: route.abort())
    page.goto(address)
    return page


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


@contextmanager
def writing(page, words):
    """Asks for a story and, on leaving, waits for its end."""
    page.get_by_label("Words").fill(words)
    press(page, "Write")
    yield
    for word in split_words(words):
        expect(page.locator("#story mark", has_text=word).first).to_be_visible()
    expect(page.get_by_label("Details")).to_have_value(re.compile("Seed"))


def test_the_page_as_two_visitors_use_it(browser, start, tmp_path, monkeypatch):
    address = start()
    page, other = visit(browser, address), visit(browser, address)
    expect(page.locator("#model")).to_have_text("Model: atom-mini")
    story = page.locator("#story p")

    other.get_by_label("Sentence").fill(MARKUP)
    with writing(page, 'Amara walrus; "ice cream"'), writing(other, "violin, puddle"):
        pass
    expect(other.locator("#story")).to_contain_text(MARKUP)
    expect(other.locator("#story")).not_to_contain_text("walrus")
    press(page, "Copy")
    assert page.evaluate("navigator.clipboard.readText()") == story.inner_text()
    page.screenshot(path=tmp_path / "story.png")

    with monkeypatch.context() as slowly:  # so that each story is still coming when it is cut off
        slowly.setattr(playground, "FRAME_SECONDS", 0.2)
        slowly.setattr(playground, "FRAME_CHARACTERS", 3)
        for name in ("Oliver", "Priya"):
            page.get_by_label("Words").fill(name)
            press(page, "Write")
            expect(story).to_contain_text(name)
        with page.expect_response(re.compile("queue/join")):
            press(page, "Stop")
        stopped = None
        while stopped != (stopped := story.inner_text()):  # frames may still be on their way
            page.wait_for_timeout(1500)
    assert page.get_by_label("Details").input_value() == ""  # which a whole story fills
    assert "Priya" in stopped and "Oliver" not in stopped

    for label, wrong, message in (
        ("Sentence", f"Summary: {MARKUP}", "cannot hold this sentence"),
        ("Seed", "seven", "whole number"),
        ("Words", "cat ???", "needs a letter"),
    ):
        page.get_by_label(label).fill(wrong)
        press(page, "Write")
        field = page.locator(".block", has=page.get_by_label(label))
        expect(field.get_by_text(message)).to_be_visible()
    page.screenshot(path=tmp_path / "mistakes.png", full_page=True)

    other.get_by_role("tab", name="Chat").click()
    for turn, message in enumerate((MARKUP, "Write a short story."), 1):
        other.get_by_label("Message", exact=True).fill(message)
        press(other, "Send")
        expect(other.get_by_test_id("bot")).to_have_count(turn)
    expect(other.get_by_test_id("user").first).to_contain_text(MARKUP)
    assert other.locator("#planted").count() == 0
    other.screenshot(path=tmp_path / "chat.png", full_page=True)

    other.get_by_role("tab", name="Continue a text").click()
    press(other, "Continue")
    expect(other.get_by_role("tabpanel").locator("textarea:disabled:visible")).to_have_value(
        re.compile("^Once upon a time.")
    )


def test_a_model_that_was_not_trained_for_stories_gets_a_notice(browser, start, standard):
    tokenizer = load(standard)[1]
    record_prompt_format(tokenizer, "raw", None)
    tokenizer.save_pretrained(standard)
    page = visit(browser, start("--model", standard.rename(standard.with_name("<i>mine"))))
    expect(page.get_by_text(NO_STORIES)).to_be_visible()
    expect(page.locator("#model")).to_have_text("Model: <i>mine")
    assert page.get_by_label("Words").count() == 0


def test_words_are_split_at_commas_semicolons_and_spaces_but_not_in_quotes():
    text = 'cat,dog; don\'t  "ice cream" “Mary Jane”, "open'
    assert split_words(text) == ["cat", "dog", "don't", "ice cream", "Mary Jane", "open"]
