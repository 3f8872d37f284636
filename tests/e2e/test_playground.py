"""The playground in headless Chromium."""

import base64
import hashlib
import io
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from baton import Client
from tests.support import videos
from tests.support.cases import psnr
from tests.support.processes import baton, free_port, running, wait_for, wait_for_replicas
from tests.support.stand_in import TEXT, stand_in, text_fleet
from tests.support.tools import tool
from tests.support.web import send
from tests.support.zoo import unets

FOX = "a fox in the snow"
ODD = """a cat <img src=x onerror="document.title='run'"> ' $(touch run) \\ 雪"""
KEYS = ("key-31aa", "key-77bc")
PHONE = {"width": 375, "height": 667}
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


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    """A gateway with two keys, and a stand-in that writes slowly."""
    keys = {f"user{number}": {"key": key} for number, key in enumerate(KEYS)}
    (path := tmp_path_factory.mktemp("keyed") / "keys.yaml").write_text(json.dumps({"version": 1, "keys": keys}))
    with text_fleet(1, "--http-port=0", f"--api-keys={path}", sleep=0.05) as (gateway, _):
        with Client(gateway.address, api_key=KEYS[0]) as client:
            wait_for_replicas(client, 1)
        yield gateway


def visit(page, served, **fields):
    page.goto(served.url)
    expect(page.get_by_role("status")).to_contain_text("Ready")
    for label, value in fields.items():
        page.get_by_label(label, exact=True).fill(value)


def generate(page, prompt, outcome="Done"):
    page.get_by_label("Prompt").fill(prompt)
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text(outcome)


def download(page, run):
    with page.expect_download() as started:
        run.get_by_role("link", name="Save").click()
    return started.value


def saved(page, run):
    return Image.open(download(page, run).path())


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def drop(page, name, kind, data):
    carried = page.evaluate_handle(
        """([bytes, name, type]) => { const carried = new DataTransfer();
            carried.items.add(new File([new Uint8Array(bytes)], name, {type})); return carried; }""",
        [list(data), name, kind],
    )
    page.dispatch_event("body", "drop", {"dataTransfer": carried})


def run_copied(page, folder, language):
    press(page, f"Copy as {language}")
    code, path = page.evaluate("navigator.clipboard.readText()"), f"{Path(tool('grpcurl')).parent}:{os.defpath}"
    command = [sys.executable if language == "Python" else "sh", "-c", code]
    return subprocess.run(command, cwd=folder, env={"PATH": path}, capture_output=True, check=True).stdout


def picture_from_grpcurl(page, folder):
    events = json.loads(b"[" + run_copied(page, folder, "grpcurl").replace(b"}\n{", b"},{") + b"]")
    return Image.open(io.BytesIO(base64.b64decode(events[-2]["image"]["data"])))


def expect_sentence(page, text):
    """It is an alert, wholly in view, and in type of the ordinary size."""
    alert = page.get_by_role("alert").filter(has_text=text)
    expect(alert).to_be_in_viewport(ratio=1)
    expect(alert).to_have_css("font-size", "15px")


def on_store(page, body):
    """Runs a function's body on the history's object store, and returns the result of the request that it returns."""
    return page.evaluate(
        """async () => {
            const resultOf = (request) => new Promise((done) => { request.onsuccess = () => done(request.result); });
            const database = await resultOf(indexedDB.open("baton-playground"));
            const store = database.transaction("history", "readwrite").objectStore("history");
            const [entry] = await resultOf(store.getAll());
            return resultOf((() => { BODY })());
        }""".replace("BODY", body)
    )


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
    drop(page, name, "image/png", fox.data)
    expect(page.get_by_role("button", name=f"Remove {name}")).to_be_visible()
    generate(page, ODD)
    shown = saved(page, page.locator(".run"))
    assert psnr(shown, client.generate(ODD, images=[fox], steps=4, seed=2**64 - 1).images[0].to_pil()) > 60
    assert (page.title(), page.locator("img[src=x], b").count()) == ("Baton playground", 0)

    run_copied(page, tmp_path, "Python")
    assert psnr(Image.open(tmp_path / "baton.png"), shown) > 60
    assert psnr(picture_from_grpcurl(page, tmp_path), shown) > 60
    assert not (tmp_path / "run").exists()


def test_a_strength_redraws_the_attached_picture_and_so_does_the_copied_code(page, miniature, client, tmp_path):
    fox = client.generate(FOX, seed=1, steps=4).images[0]
    fox.save(tmp_path / "fox.png")
    visit(page, miniature, Steps="4", Seed="2", Strength="0.5")
    drop(page, "fox.png", "image/png", fox.data)
    expect(page.get_by_role("button", name="Remove fox.png")).to_be_visible()
    generate(page, "an owl")
    expected = client.generate("an owl", images=[fox], steps=4, seed=2, strength=0.5).images[0].to_pil()
    run_copied(page, tmp_path, "Python")
    for picture in (saved(page, page.locator(".run")), Image.open(tmp_path / "baton.png")):
        assert psnr(picture, expected) > 60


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


def test_by_keyboard_alone_with_a_key_a_request_is_sent_and_cancelled(page, keyed):
    page.goto(keyed.url)
    for typed, before in (("wrong\n", "needs an API key"), (f"{KEYS[0]}\n", "does not know")):
        expect_sentence(page, before)
        page.keyboard.type(typed)
    expect(page.get_by_role("status")).to_contain_text("Ready")
    page.keyboard.type("a cat\n")
    expect(page.locator(".run .text")).not_to_be_empty()
    expect(page.get_by_label("Steps", exact=True)).to_be_hidden()
    with Client(keyed.address, api_key=KEYS[0]) as client:
        assert client.models()[0].replicas[0].running == 1
        page.keyboard.press("Escape")
        expect(page.get_by_role("status")).to_have_text("Cancelled")
        wait_for(lambda: client.models()[0].replicas[0].running == 0, 10)
    expect(page.locator(".run .text")).not_to_be_empty()
    assert "BATON_API_KEY" in (code := page.locator("#snippet").inner_text()) and KEYS[0] not in code


def test_a_key_is_changed_and_removed_and_is_no_part_of_the_history(page, keyed):
    def enter(key):
        page.get_by_label("API key").fill(key)
        press(page, "Use this key")

    def key_of_a_request():
        with page.expect_request("**/generate") as sent:
            generate(page, "a cat")
        return sent.value.headers["authorization"].removeprefix("Bearer ")

    page.set_viewport_size(PHONE)
    page.goto(keyed.url)
    enter(KEYS[0])
    page.get_by_label("Max tokens").fill("2")
    press(page, "Change key")
    enter("a-typo")
    expect_sentence(page, "does not know that API key")
    assert key_of_a_request() == KEYS[0]
    enter(KEYS[1])
    expect(page.get_by_label("API key")).to_be_hidden()
    assert key_of_a_request() == KEYS[1]
    stored = on_store(page, "return store.getAll()")
    assert [entry["version"] for entry in stored] == [2, 2]
    assert "key-" not in json.dumps([stored, page.evaluate("({...localStorage})")])

    press(page, "Change key")
    press(page, "Remove the key")
    expect_sentence(page, "needs an API key")
    assert page.evaluate("sessionStorage.length") == 0
    expect(page.get_by_label("Max tokens")).to_have_value("2")


def test_choices_outlast_a_new_key(page, miniature):
    def want_a_key(route):
        return route.continue_() if "authorization" in route.request.headers else route.fulfill(status=401)

    visit(page, miniature)
    choices = {"Step cache": "tea_cache", "Compare with": "sea_cache", "Model": "text"}
    for label, value in choices.items():
        page.get_by_label(label).select_option(value)
    page.get_by_label("Prompt").fill(FOX)
    page.route("**/playground/*", want_a_key)
    press(page, "Generate")
    page.get_by_label("API key").fill("another")
    press(page, "Use this key")
    expect(page.get_by_role("status")).to_contain_text("Ready")
    assert {label: page.get_by_label(label).input_value() for label in choices} == choices


def test_the_page_waits_for_a_stack_that_starts_and_says_when_it_stops(page):
    page.set_viewport_size(PHONE)
    port = free_port()
    with running("gateway", *TEXT, f"--worker=ar=127.0.0.1:{port}", "--http-port=0") as gateway:
        page.goto(gateway.url)
        expect_sentence(page, "is not ready yet: it waits for ar")
        page.get_by_label("Prompt").fill("a cat")
        with stand_in(port=port, sleep=0.05):
            expect(page.get_by_role("status")).to_contain_text("Ready")
            expect(page.get_by_role("alert")).to_have_count(0)
            page.keyboard.press("Enter")
            expect(page.locator(".run .text")).not_to_be_empty()
            gateway.process.send_signal(signal.SIGINT)
            expect_sentence(page, re.compile("closed before the result|shutting down"))
            gateway.process.wait(60)
            expect_sentence(page, "cannot be reached. Check that the server is running")


def test_results_outlast_a_reload_and_one_click_repeats_one(page, miniature):
    prompts, entries = ["a tall owl at night", "a pig in the desert", ODD], page.locator(".entry")
    page.set_viewport_size(PHONE)
    visit(page, miniature, Steps="3", Guidance="1.5")
    generate(page, prompts[0])
    first = saved(page, page.locator(".run"))
    page.get_by_label("Steps", exact=True).fill("2")
    for prompt in prompts[1:]:
        generate(page, prompt)

    page.reload()
    expect(entries.locator(".prompt")).to_have_text(prompts[::-1])
    seed = json.loads(first.text["baton"])["seed"]
    expect(entries.last.locator(".facts")).to_have_text(f"seed {seed} · miniature · steps 3 · guidance 1.5")
    page.request_gc()  # the pictures' URLs must not depend on what the collector leaves
    entries.last.scroll_into_view_if_needed()
    expect(entries.last.locator("img")).to_have_js_property("naturalWidth", first.width)
    entries.last.locator("img").click()
    assert saved(page, page.locator(".run")).tobytes() == first.tobytes()

    press(entries.last, "Repeat")
    expect(entries).to_have_count(4)
    expect(page.get_by_role("status")).to_have_text("Done")
    assert psnr(saved(page, page.locator(".run")), first) > 60
    press(entries.last, "Use settings")
    values = [page.get_by_label(label, exact=True).input_value() for label in ("Seed", "Steps", "Guidance")]
    assert values == [str(seed), "3", "1.5"]

    press(entries.nth(1), "Delete")
    expect(entries.locator(".prompt")).to_have_text([prompts[0], prompts[1], prompts[0]])
    press(page, "Edit this")
    page.on("dialog", lambda dialog: dialog.accept())
    press(page, "Clear")
    expect(page.locator(".entry, .run")).to_have_count(0)
    assert on_store(page, "return store.count()") == 0
    generate(page, "make it snow")  # the form's image has outlived its entry


def test_the_history_is_bounded_and_leaves_other_versions_alone(page, miniature):
    visit(page, miniature, Steps="1")
    generate(page, "a frog")
    copies = """for (let time = 1; time < 100; time++) store.put({...entry, id: `old-${time}`, time, version: 1});
        return store.put({version: 3, id: "later", shape: "unknown"})"""
    on_store(page, copies)
    generate(page, "a lemon")
    ids = set(on_store(page, "return store.getAllKeys()"))
    assert (len(ids), ids & {"old-1", "old-2", "later"}) == (101, {"old-2", "later"})
    expect(page.locator(".entry")).to_have_count(100)

    heavy = """const image = {file: new File([new Uint8Array(2 ** 20)], "photo.png")};
        const request = {...entry.request, images: Array(256).fill(image)};
        return store.put({...entry, id: "old-heavy", time: 1000, request})"""
    on_store(page, heavy)
    generate(page, "a car")
    expect(page.locator(".entry .prompt")).to_have_text(["a car", "a lemon", "a frog"])


def test_a_browser_that_stores_nothing_keeps_results_until_the_reload(page, miniature):
    page.add_init_script("IDBObjectStore.prototype.put = () => { throw new DOMException('', 'QuotaExceededError') }")
    visit(page, miniature, Steps="1")
    generate(page, "a frog")
    generate(page, "a lemon")
    expect_sentence(page, "a reload will lose it")
    expect(page.locator(".entry .prompt")).to_have_text(["a lemon", "a frog"])


def test_a_picture_outlasts_a_bad_size_a_cancellation_and_a_text_file(page, miniature):
    page.set_viewport_size(PHONE)
    visit(page, miniature, Steps="2", Seed="41")
    generate(page, "a whale")
    result = page.locator("#result")
    picture = saved(page, result).tobytes()

    page.get_by_label("Size").fill("12 by 7")
    generate(page, "a ghost", "Failed")
    expect_sentence(page, "'12 by 7'")
    page.get_by_label("Size").fill("")
    page.get_by_label("Steps", exact=True).fill("1000")
    generate(page, "a ghost", "Generating…")
    expect(page.locator("#attempt .steps .ended").first).to_be_attached()
    press(page, "Cancel")
    expect(page.get_by_role("status")).to_have_text("Cancelled")
    page.locator("#history").scroll_into_view_if_needed()
    drop(page, "notes.txt", "text/plain", b"a list")
    expect_sentence(page, "notes.txt is not an image")

    expect(result.locator(".facts")).to_contain_text("seed 41")
    assert (saved(page, result).tobytes(), page.locator(".entry").count()) == (picture, 1)


def test_an_edit_is_saved_as_the_command_line_saves_it_and_its_code_needs_no_file(page, miniature, tmp_path):
    seed, prompt = 2**63 + 5, "put it in the désert"
    visit(page, miniature, Steps="3", Guidance="2", Seed=str(seed))
    page.get_by_label("Before drawing").select_option("think")
    generate(page, prompt)
    source = download(page, page.locator(".run"))
    press(page, "Edit this")
    generate(page, prompt)
    edit = download(page, page.locator(".run"))
    assert source.suggested_filename != edit.suggested_filename
    page.reload()
    expect(page.locator("#snippet")).to_contain_text("images")
    shown = Image.open(edit.path())
    run_copied(page, tmp_path, "Python")
    assert psnr(Image.open(tmp_path / "baton.png"), shown) > 60
    assert psnr(picture_from_grpcurl(page, tmp_path), shown) > 60

    flags = ["--model=miniature", f"--seed={seed}", "--steps=3", "--guidance=2", "--mode=think", "-o", "cli.png"]
    baton("generate", prompt, "--target", miniature.address, "--image", source.path(), *flags, cwd=tmp_path)
    record = json.loads(shown.text["baton"])
    assert record == json.loads(Image.open(tmp_path / "cli.png").text["baton"])
    assert (shown.text["Description"], record["seed"]) == (prompt, seed)
    assert record["settings"]["images"] == [f"sha256:{hashlib.sha256(source.path().read_bytes()).hexdigest()}"]


def test_a_comparisons_counts_add_up_and_its_sides_have_their_own_names(page, miniature, tmp_path):
    visit(page, miniature, Seed="8")
    page.get_by_label("Step cache").select_option("cache_dit")
    page.get_by_label("Compare with").select_option("sea_cache")
    generate(page, "a robot at sunset")
    runs = page.locator(".run").all()
    for run in runs:
        text = run.inner_text()
        computed, skipped = (float(re.search(rf"([\d.]+) {end}", text)[1]) for end in ("of 50 steps", "skipped"))
        assert skipped > 0 and computed + skipped == pytest.approx(50)
    assert "parts of steps" in runs[0].inner_text()
    files = [download(page, run) for run in runs]
    assert files[0].suggested_filename != files[1].suggested_filename
    run_copied(page, tmp_path, "Python")
    for file, name in zip(files, ("baton.png", "baton-2.png"), strict=True):
        assert psnr(Image.open(file.path()), Image.open(tmp_path / name)) > 60


def test_advice_leads_to_an_edit_and_to_the_model_that_answers(page, miniature):
    visit(page, miniature, Seed="1", Steps="8")
    generate(page, "Could you draw a lion in the snow?")
    expect(page.locator("#advice")).to_be_hidden()
    generate(page, "Please make it sunset")
    expect_sentence(page, "press “Edit this”")
    press(page, "Change the last picture")
    expect(page.locator(".entry")).to_have_count(3)
    expect(page.locator(".run .text")).to_contain_text(re.compile("lion .* at sunset"))
    expect(page.locator("#advice")).to_be_hidden()

    generate(page, "What's in the picture")
    expect_sentence(page, "does not answer questions")
    press(page, "Ask the model “text”")
    expect(page.locator("#result h2")).to_have_text("Answer")
    expect(page.locator(".run .text")).to_contain_text(re.compile("lion .* in the snow"))


def test_only_the_controls_that_a_model_takes_are_shown_and_sent(page, miniature):
    cached = ["previews", "sea_cache"]
    models = {  # the tasks, the features, the stages, the sizes, and the controls
        "stock": (["image", "unconditional"], [], ["dit"], ["32x32"], "seed steps"),
        "flux": (["image"], cached, ["encoder", "dit"], [], "prompt cache_backend compare seed size steps guidance"),
        "editor": (["redraw"], ["previews"], ["dit"], [], "prompt seed size steps guidance strength"),
        "causal_lm": (["text", "chat"], [], ["ar"], [], "prompt seed max_tokens"),
    }
    listed = send(miniature, "/playground/models")[1]
    assert listed["models"][0]["identity"]  # by which the page knows that a model's workers have answered
    for name, (tasks, features, stages, sizes, controls) in models.items():
        limits = {"sizes": sizes} | ({"steps": 1000} if "steps" in controls else {})
        model = {"alias": name, "pipeline": name, "ready": True, "tasks": tasks, "features": features, "limits": limits}
        listed["models"].append(model | {"identity": name, "replicas": [{"stage": stage} for stage in stages]})
    page.route("**/models", lambda route: route.fulfill(json=listed))
    visit(page, miniature, Size="64x64", Steps="2", Guidance="3", Strength="0.5", **{"Max tokens": "5"})
    page.get_by_label("Prompt").fill(FOX)
    page.get_by_label("Step cache").select_option("sea_cache")
    page.get_by_label("Before drawing").select_option("think")
    known = {"prompt", "cache_backend", "compare", "mode", "seed", "size", "steps", "guidance", "max_tokens"}
    known.add("strength")
    for name, (tasks, features, *_, controls) in models.items():
        page.get_by_label("Model").select_option(name)
        shown = page.locator("#form label:visible").evaluate_all("(labels) => labels.map(({control}) => control.id)")
        assert set(shown) & known == set(controls.split())
        with page.expect_request("**/generate") as sent:
            press(page, "Generate")
        given = {field for field, value in sent.value.post_data_json.items() if value}
        assert given - {"model", "previews"} == set(controls.split()) - {"compare", "strength"}  # which needs a picture
        assert ("previews" in given) == ("previews" in features)
        assert page.get_by_role("button", name="Add an image").is_visible() == ("redraw" in tasks)
        expect(page.get_by_role("status")).not_to_have_text("Generating…")


def test_only_the_pages_own_files_are_served(miniature):
    for name in ("playground.py", "../playground.html", ""):
        status, body = send(miniature, f"/?file={name}")
        assert (status, body["error"]["param"]) == (404, "file")


def test_the_fast_preset_is_compared_and_a_solver_is_chosen(page, miniature, client):
    visit(page, miniature, Seed="5")
    page.get_by_label("Solver").select_option("unipc")
    page.get_by_label("Compare with").select_option("fast")
    generate(page, FOX)
    expect(page.locator("#verdict")).to_contain_text("dB")
    expect(page.locator("#runs .run").last).to_contain_text(re.compile(r"\D\d of 50 steps computed"))
    expect(page.locator("#entries")).to_contain_text("against the fast preset")
    for run, options in zip(page.locator("#runs .run").all(), ({"solver": "unipc"}, {"preset": "fast"}), strict=True):
        assert psnr(saved(page, run), client.generate(FOX, seed=5, **options).images[0].to_pil()) > 60


@pytest.mark.slow
def test_a_painted_mask_a_video_and_a_job_that_is_found_again(browser, page, tmp_path):
    videos.saved_video_pipeline(videos.wan, tmp_path / "wan")
    unets.sd15().save_pretrained(tmp_path / "sd")
    models = {"sd": {"model": "sd", "pipeline": "stock_dit"}, "wan": {"model": "wan", "pipeline": "stock_dit"}}
    stack = {"version": 1, "http_port": 0, "jobs": "jobs.sqlite", "models": models}
    (tmp_path / "stack.yaml").write_text(json.dumps(stack))
    Image.new("RGB", (64, 64), "red").save(tmp_path / "red.png")
    with running("serve", "--config", tmp_path / "stack.yaml") as served:
        visit(page, served, Steps="4", Strength="0.9")
        page.locator("#files").set_input_files(tmp_path / "red.png")
        press(page, "Paint a mask")
        page.get_by_label("Brush").fill("96")
        page.get_by_label("The part to draw again").click(position={"x": 60, "y": 60})
        generate(page, FOX)
        picture = saved(page, page.locator("#runs .run")).convert("RGB")
        assert picture.getpixel((56, 56)) == (255, 0, 0) != picture.getpixel((13, 13))
        run_copied(page, tmp_path, "Python")
        assert psnr(Image.open(tmp_path / "baton.png"), picture) > 60
        page.screenshot(path=os.environ.get("SCREENSHOT", tmp_path / "page.png"))

        first = browser.new_page()
        visit(first, served)
        first.get_by_label("Model").select_option("wan")
        for label, value in {"Steps": "200", "Frames": "9", "Size": "32x32", "Prompt": "a film"}.items():
            first.get_by_label(label, exact=True).fill(value)
        first.get_by_label("Run as a job").check()
        with first.expect_response("**/playground/jobs/*"):
            press(first, "Generate")
        first.close()
        page.locator("#job-entries").get_by_text("a film").click()
        video = page.locator("#runs video:visible")
        expect(video).to_have_js_property("videoWidth", 32)
        assert download(page, page.locator("#runs .run")).suggested_filename.endswith(".mp4")
