import csv
import io
import json
import shutil
from dataclasses import replace

import pytest

from baton.cli.batch.folder import open_folder
from baton.cli.batch.prompts import PromptFile
from baton.cli.batch.run import Batch
from baton.cli.batch.sources import Source, _local_source
from baton.cli.calibration.command import _read_prompts
from baton.client.requests import build_request
from tests.support.cases import ROOT, raises
from tests.support.processes import baton


def read(tmp_path, data, name="prompts.txt"):
    (tmp_path / name).write_bytes(data)
    return PromptFile.read(tmp_path / name)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "form"), [("a.txt", "%s"), ("a.JSONL", '{"prompt": "%s"}'), ("a", '{ "prompt":"%s"}')]
)
def test_a_file_as_editors_save_it_reads_like_a_clean_one(tmp_path, ending, name, form):
    prompts = {1: "{a|b} cat", 4: "雪\N{LINE SEPARATOR}fox"}
    text = ending.join([form % prompts[1] + " ", "", "\t", "\N{BYTE ORDER MARK}" + form % prompts[4], ""])
    file = read(tmp_path, text.encode("utf-8-sig"), name)
    assert {number: file.request(number)["prompt"] for number in file.lines} == prompts


def test_values_as_tables_export_them_are_understood(tmp_path):
    options = read(tmp_path, b'{"seed": 7.0, "guidance": 2.5, "mode": " Think", "steps": null}').request(1)
    assert build_request("a", options) == build_request("a", {"seed": 7, "guidance": 2.5, "mode": "think"})


def test_what_cannot_be_read_is_named(tmp_path):
    file = read(tmp_path, "a cat\ncafé\n".encode("latin-1"))
    assert file.request(1) == {"prompt": "a cat"}
    with raises("INVALID_ARGUMENT", "not UTF-8"):
        file.request(2)
    with raises("INVALID_ARGUMENT", "Prompt: unknown key"):
        read(tmp_path, b'{"Prompt": "a"}').request(1)
    for data, cause in (
        ("雪地里的狐狸".encode("utf-16"), "UTF-16"),
        (b" \n", "no prompts"),
        (b'[\n{"a": 1}]', "each line"),
    ):
        with raises("INVALID_ARGUMENT", cause):
            read(tmp_path, data, "prompts.json")


def test_a_folder_of_version_1_is_continued(tmp_path):
    stored = shutil.copytree(ROOT / "tests/data/batch-v1", tmp_path / "stored")
    done = baton("generate", "--prompts", stored / "prompts.jsonl", "-o", stored, "--steps=4")
    assert (done.returncode, done.stderr) == (0, "0 done, 2 done before, 0 failed\n")
    with open_folder(stored) as folder:
        source = Source("another model")
        batch = Batch(PromptFile.read(stored / "prompts.jsonl"), folder, {"steps": 4}, lambda _: source, print)
        assert [job.line for job in batch.plan()] == [1, 2]
        with raises("FAILED_PRECONDITION", "another run"), open_folder(stored):
            pass
    (stored / "results.jsonl").write_text('{"version": 2}\n')
    with raises("FAILED_PRECONDITION", "not from this version"), open_folder(stored):
        pass


SHEET = [
    ["SKU", " Prompt", "SEED", "Guidance Scale", "negative-prompt", "stop_token_ids", ""],
    ["007", 'a "red" fox; snow,\tand\n\n雪', "18446744073709551615", "2,5", "fog", "[1, 2]", ""],
    ["", "", "", "", "", "", ""],
    [],
    ["=1+1", " a cat ", "7.0", "", "", "", "note"],
]
FOX = {"prompt": SHEET[1][1], "seed": 2**64 - 1, "guidance": 2.5, "negative_prompt": "fog", "stop_token_ids": [1, 2]}


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "separator", "above"),
    [("a.csv", ",", ""), ("a.CSV", ";", "sep=;\nSpring, 2024\n\n"), ("a.tsv", "\t", ""), ("a.txt", "\t", "")],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, name, separator, above, ending, quoting):
    csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting, lineterminator="\n").writerows(SHEET)
    file = read(tmp_path, (above + text.getvalue()).replace("\n", ending).encode("utf-8-sig"), name)
    assert [file.options(number) for number in file.lines] == [FOX, {"prompt": "a cat", "seed": 7}]
    assert [file.labels(number)["metadata"] for number in file.lines] == [
        {"SKU": "007"},
        {"SKU": "=1+1", "column 7": "note"},
    ]
    assert [number - above.count("\n") for number in file.lines] == [2, 7]
    assert len(file.hints()) == 1 + bool(above)


def test_tables_of_one_column_and_of_no_prompt(tmp_path):
    file = read(tmp_path, b'prompt\na cat, at night; wet\n\xef\xbb\xbfprompt\n"a fox, ""red"""', "a.csv")
    assert [file.options(number)["prompt"] for number in file.lines] == ["a cat, at night; wet", 'a fox, "red"']
    assert read(tmp_path, b"Seed,steps\n1,2E+1", "a.csv").options(2) == {"seed": 1, "steps": 20}
    assert read(tmp_path, b"prompt\na cat, a fox").options(2) == {"prompt": "a cat, a fox"}


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("a cat, at night,1", "3 cells, and the header has 2"),
        ('"OPEN" on a door,1', "a quote that does not end its cell"),
        ("a cat,1.23457E+11", "may have rounded"),
        ('a cat,"12,000"', "no thousands separator"),
        ("a cat,1.5", "whole number"),
        ("a cat,NaN", "must be a number"),
        ("#N/A,1", "formula"),
        (",1", "prompt: is empty"),
        ("café,1", "CSV UTF-8"),
    ],
)
def test_a_doubtful_row_is_named_and_costs_only_itself(tmp_path, row, problem):
    file = read(tmp_path, f"prompt,seed\n{row}\na fox,2".encode("cp1252"), "a.csv")
    with raises("INVALID_ARGUMENT", problem):
        file.options(2)
    assert file.options(3) == {"prompt": "a fox", "seed": 2}


@pytest.mark.parametrize(
    ("name", "data", "problem"),
    [
        ("a.csv", b"sku,description,seed\n1,a cat,2", "no column named prompt"),
        ("a.csv", b"prompt,Steps,num_inference_steps\na,1,2", "two columns for steps"),
        ("a.csv", b"prompt,seed\n,", "no prompts below"),
        ("a.csv", b'prompt\n"a cat\na fox\n', "all up to line 3 is left out"),
        ("a.xlsx", b"PK", "save its sheet as CSV"),
    ],
)
def test_a_doubtful_table_is_named(tmp_path, name, data, problem):
    with raises("INVALID_ARGUMENT", problem):
        read(tmp_path, data, name).options(2)


def test_json_lines_take_an_id_and_metadata(tmp_path):
    file = read(tmp_path, b'{"id": 0, "prompt": "a cat", "metadata": {"tags": ["x"]}}')
    assert (file.options(1), file.labels(1)) == ({"prompt": "a cat"}, {"id": 0, "metadata": {"tags": ["x"]}})


def test_a_calibration_takes_a_tables_prompts_and_names_what_it_leaves(tmp_path, capsys):
    assert _read_prompts(read(tmp_path, b"sku;prompt;seed\n1;a cat, wet;2", "a.csv").path) == ["a cat, wet"]
    assert "leaves out the file's seed" in capsys.readouterr().err


def test_retrained_weights_are_drawn_again_and_a_record_with_no_weights_holds(tmp_path):
    file = read(tmp_path, b'{"prompt": "a cat", "adapters": "adapter"}\n{"prompt": "a fox"}')
    for name in ("model", "lora"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "weights.safetensors").write_bytes(b"first")
    flags = dict.fromkeys(["target", "revision", "pipeline", "quantize", "components"])
    flags |= {"model": str(tmp_path / "model"), "adapter": str(tmp_path / "lora")}

    def run(out, source):
        with open_folder(out) as folder, open(out / "results.jsonl", "a") as results:
            jobs = Batch(file, folder, {}, lambda _: source, print).plan()
            results.writelines(json.dumps({"version": 1, "key": job.key, "images": []}) + "\n" for job in jobs)
        return [job.line for job in jobs]

    assert [run(tmp_path / "new", _local_source(flags)) for _ in range(2)] == [[1, 2], []]
    for name, lines in (("lora", [1]), ("model", [1, 2])):
        (tmp_path / name / "weights.safetensors").write_bytes(b"again")
        assert run(tmp_path / "new", _local_source(flags)) == lines
    unnamed = replace(_local_source(flags), local_weights="", adapter_weights={})
    assert [run(tmp_path / "old", source) for source in (unnamed, _local_source(flags))] == [[1, 2], []]
