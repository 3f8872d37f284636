"""`baton`, with a DiT whose every layer waits for as many seconds as the file in $BATON_TEST_FAULT says."""

import os
import time
from pathlib import Path

from baton.cli.main import main, prepare_imports

prepare_imports()
from baton_services.models.hunyuan_image3.backbone import Layer  # noqa: E402

real = Layer.forward


def forward(*arguments):
    started = time.monotonic()
    while time.monotonic() - started < float(Path(os.environ["BATON_TEST_FAULT"]).read_text() or "inf"):
        time.sleep(0.02)
    return real(*arguments)


Layer.forward = forward
main()
