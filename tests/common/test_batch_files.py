import shutil

import pytest

from baton.cli.batch.folder import open_folder
from baton.cli.batch.prompts import PromptFile
from baton.cli.batch.run import Batch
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
    with open_folder(stored, {}) as folder:
        batch = Batch(PromptFile.read(stored / "prompts.jsonl"), folder, {"steps": 4}, {"": "another model"}, print)
        assert [job.line for job in batch.plan()] == [1, 2]
        with raises("FAILED_PRECONDITION", "another run"), open_folder(stored, {}):
            pass
    (stored / "results.jsonl").write_text('{"version": 2}\n')
    with raises("FAILED_PRECONDITION", "not from this version"), open_folder(stored, {}):
        pass
