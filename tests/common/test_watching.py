import pytest
from structlog.testing import capture_logs

from baton.config import watching
from baton.config.watching import Watched
from baton.errors import unusable
from tests.support.mounts import Mount


@pytest.fixture(autouse=True)
def _polled_by_hand(monkeypatch):
    monkeypatch.setattr(watching, "_POLL_S", 3600)


def watch(path):
    def read():
        if "bad" in (text := path.read_text()):
            raise unusable("it is bad")
        return text

    return Watched([path], read)


def polled(watched, times=2):
    with capture_logs() as logged:
        for _ in range(times):
            watched.poll()
    return [record.get("problem") for record in logged]


def test_a_change_applies_once_the_file_has_stopped_changing(tmp_path):
    (path := tmp_path / "file").write_text("one\n")
    watched = watch(path)
    for text in ("two\n", "two\nthree\n"):
        path.write_text(text)
        assert (polled(watched, 1), watched.value) == ([], "one\n")
    assert (polled(watched, 5), watched.value) == ([None], "two\nthree\n")


def test_kubernetes_swap_is_a_change(tmp_path):
    mount = Mount(tmp_path, {"file": "one\n"})
    watched = watch(tmp_path / "file")
    mount.swap({"file": "two\n"})
    assert (polled(watched), watched.value) == ([None], "two\n")


@pytest.mark.parametrize(
    ("text", "problem"), [("bad\n", "it is bad"), (None, "FileNotFoundError"), ("a: 1\nkey: ab", "breaks off")]
)
def test_a_bad_file_is_reported_once_and_changes_nothing(tmp_path, text, problem):
    (path := tmp_path / "file").write_text("a: 1\nkey: abcd\n")
    watched = watch(path)
    path.write_text(text) if text else path.unlink()
    [reported] = polled(watched, 5)
    assert (problem in reported, watched.value) == (True, "a: 1\nkey: abcd\n")
    path.write_text("a: 1")  # without its last line, and with no line break
    assert (polled(watched), watched.value) == ([None], "a: 1")
