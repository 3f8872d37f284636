"""Saves the plots of `baton bench` and `baton calibrate`."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

from baton.client.files import write_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def save_figure(figure: "Figure", path: Path) -> None:
    file = io.BytesIO()
    figure.savefig(file, format=path.suffix.removeprefix("."), dpi=110)
    write_file(path, file.getvalue())
