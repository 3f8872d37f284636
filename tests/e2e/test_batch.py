"""`baton generate --prompts`, and `baton bench`'s sweep."""

import json
import signal

import pytest
from PIL import Image

from baton import Client
from tests.support.adapters import HUNYUAN_LAYERS, linear_layers, with_adapter
from tests.support.cases import psnr
from tests.support.processes import BATON, baton, running, started, wait_for, wait_for_replicas
from tests.support.stand_in import text_fleet


def records(folder):
    lines = (folder / "results.jsonl").read_text().split("\n")[:-1]
    return sorted((json.loads(line) for line in lines if line.endswith("}")), key=lambda record: record["line"])


def test_bad_lines_cost_only_themselves_and_each_png_says_how_it_was_made(miniature, tmp_path):
    Image.new("RGB", (64, 64), "red").save(tmp_path / "red.png")
    lines = [
        '{"prompt": "a fox in the snow", "seed": 5, "guidance": 2, "n": 2, "cache_salt": "private"}',
        '{"prompt": "a cat", "steps": 0}',
        "",
        '{"prompt": "make it ../night 雪", "images": "red.png"}',
        '{"prompt": "a cat"',
        '{"prompt": "a cat", "mode": "direct", "max_tokens": 1, "adapters": "absent"}',
        '{"prompt": "what is this?", "model": "text", "images": ["absent.png"]}',
    ]
    (prompts := tmp_path / "prompts.jsonl").write_text("\n".join(lines))
    command = "generate", "--prompts", prompts, "-o", (out := tmp_path / "out"), "--steps=3", "--json"
    done = baton(*command, "--target", miniature.address)
    assert done.returncode == 1
    assert [failure["line"] for failure in json.loads(done.stdout)["failures"]] == [2, 5, 6, 7]
    assert "prompts.jsonl, line 2: steps: must be from 1" in done.stderr
    fox, night = records(out)
    assert sorted(path.name for path in out.iterdir()) == [*fox["images"], *night["images"], "results.jsonl"]
    assert Image.open(out / night["images"][0]).text["Description"] == "make it ../night 雪"

    second = Image.open(out / fox["images"][1])
    made = json.loads(second.text["baton"])
    assert (made["version"], made["seed"], made["index"], made["used"]["steps"]) == (1, 5, 1, 3)
    assert made["settings"] == {"steps": 3, "seed": 5, "guidance": 2, "n": 2}
    with Client(miniature.address) as client:
        assert psnr(client.generate(made["prompt"], **made["settings"]).images[1].to_pil(), second) > 60

    # Lines move, one is mended, a picture is deleted, and an input changes.
    prompts.write_text("\n".join(['{"prompt": "a cat"}', lines[3], lines[0]]))
    counts = json.loads(baton(*command, "--target", miniature.address).stdout)
    assert (counts["done"], counts["skipped"], counts["failed"]) == (1, 2, 0)
    (out / fox["images"][0]).unlink()
    Image.new("RGB", (64, 64), "blue").save(tmp_path / "red.png")
    counts = json.loads(baton(*command, "--target", miniature.address).stdout)
    assert (counts["done"], counts["skipped"], counts["failed"]) == (2, 1, 0)


def test_a_flag_that_the_server_refuses_ends_the_run(miniature, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("a cat\n" * 50)
    done = baton("generate", "--prompts", prompts, "-o", tmp_path, "--adapter=absent", "--target", miniature.address)
    assert (done.returncode, "0 failed, 50 left" in done.stderr, done.stderr.count("absent")) == (1, True, 1)


@pytest.fixture(scope="module")
def target():
    with text_fleet(1, "--max-requests=6", sleep=0.02) as (gateway, _), Client(gateway.address) as client:
        wait_for_replicas(client, 1)
        yield "--target", gateway.address


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_goes_on_and_waits_for_a_full_server(target, tmp_path, stop):
    (prompts := tmp_path / "prompts.txt").write_text("a cat\n" * 30)
    command = "generate", "--prompts", prompts, "-o", (out := tmp_path / "out"), "--max-tokens=10", *target
    with started(BATON, *command, "--concurrency=2") as first:
        wait_for(lambda: (out / "results.jsonl").exists() and len(records(out)) >= 4)
        first.process.send_signal(stop)
        assert first.process.wait(10)
        assert stop == signal.SIGKILL or "left; the same command goes on" in first.log.read_text()
    before = records(out)
    with open(out / "results.jsonl", "a") as file:
        file.write('{"version": 1, "line"')
    done = baton(*command, "--concurrency=8")
    assert (done.returncode, f"{30 - len(before)} done, {len(before)} done before, 0 failed") == (
        0,
        done.stderr.split("\n")[-2],
    )
    assert [record["line"] for record in records(out)] == list(range(1, 31))
    assert all(record in records(out) for record in before)


def test_a_sweep_measures_each_concurrency_and_plots_them(target, tmp_path):
    plot = tmp_path / "sweep.png"
    done = baton("bench", *target, "--concurrency=1,4", "--requests=4", "--max-tokens=3", "--json", "--plot", plot)
    assert [(one["concurrency"], one["requests"], one["failed"]) for one in json.loads(done.stdout)["sweep"]] == [
        (1, 4, 0),
        (4, 4, 0),
    ]
    assert Image.open(plot).size == (770, 495)


def test_a_spreadsheets_rows_are_drawn_and_named_by_a_column(miniature, tmp_path):
    rows = [
        "SKU;Prompt;Seed;Guidance;Price",
        "../Fox 1;a fox, in the snow;5;2,5;9,90",
        ";;;;",
        'b;"a cat\nat night";;;',
    ]
    (sheet := tmp_path / "sheet.csv").write_text("\n".join(rows), "utf-8-sig", newline="\r\n")
    flags = "-o", (out := tmp_path / "out"), "--steps=2", "--name-by=sku", "--target", miniature.address
    assert "change no request: SKU, Price" in baton("generate", "--prompts", sheet, *flags).stderr
    fox, cat = records(out)
    assert (fox["images"], cat["prompt"]) == ([f"Fox-1-{fox['key'][:8]}.png"], "a cat\nat night")
    assert fox["metadata"] == {"SKU": "../Fox 1", "Price": "9,90"}
    picture = Image.open(out / fox["images"][0])
    assert "9,90" not in picture.text["baton"]
    with Client(miniature.address) as client:
        assert fox["served"]["weights"] == client.models()[0].identity
        assert (
            psnr(client.generate("a fox, in the snow", seed=5, guidance=2.5, steps=2).images[0].to_pil(), picture) > 60
        )

    sheet.write_text("\n".join(rows).replace("9,90", "12"))
    assert "0 done, 2 done before" in baton("generate", "--prompts", sheet, *flags).stderr
    assert records(out) == [fox, fox | {"metadata": {"SKU": "../Fox 1", "Price": "12"}}, cat]
    refused = baton("generate", "--prompts", sheet, *flags, "--name-by=ean")
    assert "line 2: --name-by: the line has no ean; it has sku, price" in refused.stderr


def test_a_targets_retrained_adapter_is_drawn_again(endless, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("a cat")
    command = "generate", "--prompts", prompts, "-o", (out := tmp_path / "out"), "--steps=1", "--size=64x64", "--json"
    for seed in (0, 1):
        with_adapter(linear_layers(endless), tmp_path / "ink", seed, target_modules=HUNYUAN_LAYERS)
        with running("serve", endless, "--pipeline=hunyuan_image3_dit", f"--adapter=ink={tmp_path}/ink") as served:
            runs = [baton(*command, "--adapter=ink", "--target", served.address) for _ in range(2)]
        assert [json.loads(run.stdout)["done"] for run in runs] == [1, 0]
    first, second = (record["served"]["adapter_weights"]["ink"] for record in records(out))
    assert first != second
