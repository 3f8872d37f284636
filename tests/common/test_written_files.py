"""The files that the client and the command line write, when there is no room for them."""

import io
import os
import resource
from contextlib import contextmanager

import numpy as np
import PIL.Image
import pytest
from matplotlib.figure import Figure

from baton.cli.figures import save_figure
from baton.client.events import Image

NOISE = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8))
NOISE.save(PNG := io.BytesIO(), "png")
IMAGE = Image(PNG.getvalue(), "image/png", *NOISE.size)


@contextmanager
def room_for(size):
    """The limit holds for the whole process, so nothing may be imported under it: its bytecode would be cut short."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("name", "write"),
    [("old.png", IMAGE.save), ("old.JPG", IMAGE.save), ("plot.SVG", lambda path: save_figure(Figure(), path))],
)
def test_the_old_file_stays_and_the_error_names_it(tmp_path, name, write):
    write(path := tmp_path / name)  # which also does its imports
    path.write_bytes(b"old" * 1000)
    with pytest.raises(OSError, match=f"too large: '{path}'"), room_for(100):
        write(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old" * 1000)
    write(path)
    assert not path.read_bytes().startswith(b"old")


def test_links_permissions_and_pipes_stay_what_they_are(tmp_path):
    (private := tmp_path / "private.png").touch(0o600)
    (link := tmp_path / "link.png").symlink_to(private)
    IMAGE.save(link)
    assert (link.is_symlink(), private.read_bytes(), private.stat().st_mode & 0o777) == (True, IMAGE.data, 0o600)
    os.mkfifo(pipe := tmp_path / "pipe.png")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        IMAGE.save(pipe)
        assert reader.read() == IMAGE.data
