"""The playground in headless Chromium."""

import base64
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from baton import Client
from tests.support.cases import psnr
from tests.support.processes import wait_for, wait_for_replicas
from tests.support.stand_in import text_fleet
from tests.support.tools import tool

FOX = "a fox in the snow"
ODD = """a cat <img src=x onerror="document.title='run'"> ' $(touch run) \\ 雪"""
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = ["--no-proxy-server", "--disable-gpu"]  # with no GPU it would emulate one
        yield playwright.chromium.launch(executable_path=tool("chromium"), args=flags)


@pytest.fixture
def page(browser):
    """It fails the test when a script fails, or when anything is blocked or comes from another place."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    opened, faults = context.new_page(), []
    opened.on("pageerror", faults.append)
    opened.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    opened.on("request", lambda sent: "://127.0.0.1:" in sent.url or faults.append(sent.url))
    yield opened
    context.close()
    assert not faults


@pytest.fixture
def client(miniature):
    with Client(miniature.address) as connected:
        yield connected


def visit(page, served, **fields):
    page.goto(served.url)
    expect(page.get_by_role("status")).to_contain_text("Ready")
    for label, value in fields.items():
        page.get_by_label(label, exact=True).fill(value)


def generate(page, prompt, outcome="Done"):
    page.get_by_label("Prompt").fill(prompt)
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text(outcome)


def saved(page, run):
    with page.expect_download() as download:
        run.get_by_role("link", name="Save").click()
    return Image.open(download.value.path())


def test_two_backends_are_compared_on_one_seed(page, miniature, client):
    visit(page, miniature)
    page.get_by_label("Compare with").select_option("sea_cache")
    page.evaluate("""window.shown = [];
        new MutationObserver((changes) => shown.push(...changes.map((change) => change.target.alt)))
            .observe(document.body, {subtree: true, attributeFilter: ["alt"]})""")
    generate(page, FOX)
    plain, cached = page.locator(".run").all()
    seed = int(plain.locator(".facts").inner_text().rpartition(" ")[2])
    expected = client.generate(FOX, seed=seed, cache_backend="sea_cache")
    expect(cached.locator(".text")).to_have_text(expected.text)
    assert psnr(saved(page, cached), expected.images[0].to_pil()) > 60
    assert any(alt.startswith("A preview") for alt in page.evaluate("shown"))
    marks = cached.locator(".steps i").evaluate_all("(cells) => cells.map((cell) => cell.matches('.skipped'))")
    assert marks == [share < 1 for share in expected.step_cache.computed]
    assert (any(marks), plain.locator(".skipped").count()) == (True, 0)
    assert plain.locator(".timeline span:not(.seconds)").all_inner_texts() == [
        "Queue",
        "AR",
        "Hand-off",
        "Denoise",
        "Steps",
    ]
    expect(page.locator("#verdict")).to_contain_text(f"{psnr(saved(page, plain), saved(page, cached)):.0f} dB")


def test_a_dropped_image_is_edited_and_the_copied_code_does_the_same(page, miniature, client, tmp_path):
    fox, name = client.generate(FOX, seed=1, steps=8).images[0], "it's <b>a fox.png"
    fox.save(tmp_path / name)
    visit(page, miniature, Steps="4", Seed=str(2**64 - 1))
    carried = page.evaluate_handle(
        """([bytes, name]) => { const carried = new DataTransfer();
            carried.items.add(new File([new Uint8Array(bytes)], name, {type: "image/png"})); return carried; }""",
        [list(fox.data), name],
    )
    page.dispatch_event("body", "drop", {"dataTransfer": carried})
    expect(page.get_by_role("button", name=f"Remove {name}")).to_be_visible()
    generate(page, ODD)
    shown = saved(page, page.locator(".run"))
    assert psnr(shown, client.generate(ODD, images=[fox], steps=4, seed=2**64 - 1).images[0].to_pil()) > 60
    assert (page.title(), page.locator("img[src=x], b").count()) == ("Baton playground", 0)

    def run_copied(language, *command):
        page.get_by_role("button", name=f"Copy as {language}").click()
        code, path = page.evaluate("navigator.clipboard.readText()"), f"{Path(tool('grpcurl')).parent}:{os.defpath}"
        return subprocess.run(
            [*command, code], cwd=tmp_path, env={"PATH": path}, capture_output=True, check=True
        ).stdout

    run_copied("Python", sys.executable, "-c")
    assert psnr(Image.open(tmp_path / "baton.png"), shown) > 60
    events = json.loads(b"[" + run_copied("grpcurl", "sh", "-c").replace(b"}\n{", b"},{") + b"]")
    assert psnr(Image.open(io.BytesIO(base64.b64decode(events[-2]["image"]["data"]))), shown) > 60
    assert not (tmp_path / "run").exists()


def test_markup_from_a_model_or_in_an_error_stays_text(page, miniature):
    visit(page, miniature, Size="<b>big</b>")
    generate(page, FOX, "Failed")
    expect(page.locator(".run .error")).to_contain_text("'<b>big</b>'")
    expect(page.get_by_label("Size")).to_have_attribute("aria-invalid", "true")
    events = [{"notice": {"message": ODD}}, {"text": {"text": ODD, "part": "TEXT_PART_CAPTION"}}]
    page.route("**/generate", lambda route: route.fulfill(body="".join(f"data: {json.dumps(e)}\n\n" for e in events)))
    generate(page, FOX, "Failed")
    expect(page.locator(".run .text")).to_have_text(ODD)
    expect(page.locator(".run .error")).to_contain_text("closed before the result")
    assert page.locator("img[src=x], b").count() == 0


def test_on_a_narrow_screen_nothing_overflows(page, miniature):
    page.set_viewport_size({"width": 320, "height": 640})
    visit(page, miniature, Steps="4")
    page.get_by_label("Compare with").select_option("none")
    generate(page, "a" * 200)
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_by_keyboard_alone_with_a_key_a_request_is_sent_and_cancelled(page):
    with (
        text_fleet(1, "--http-port=0", "--api-key=key-31aa", sleep=0.05) as (gateway, _),
        Client(gateway.address, api_key="key-31aa") as client,
    ):
        wait_for_replicas(client, 1)
        page.goto(gateway.url)
        status = page.get_by_role("status")
        for typed, before in (("wrong\n", "needs an API key"), ("key-31aa\n", "does not know"), ("a cat\n", "Ready")):
            expect(status).to_contain_text(before)
            page.keyboard.press("ControlOrMeta+a")
            page.keyboard.type(typed)
        expect(page.locator(".run .text")).not_to_be_empty()
        expect(page.get_by_label("Steps", exact=True)).to_be_hidden()
        assert client.models()[0].replicas[0].running == 1
        page.keyboard.press("Escape")
        expect(status).to_have_text("Cancelled")
        wait_for(lambda: client.models()[0].replicas[0].running == 0, 10)
        assert "BATON_API_KEY" in (code := page.locator("#snippet").inner_text()) and "key-31aa" not in code
