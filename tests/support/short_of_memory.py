"""`baton`, whose rank 1 has no memory for more than $BATON_TEST_TOKENS tokens in its second layer.

It notes in $BATON_TEST_HELD how many objects it holds for the leader.
"""

import os
from pathlib import Path

import torch

from baton.cli.main import main, prepare_imports

prepare_imports()
from baton_services.models.hunyuan_image3.backbone import Layer  # noqa: E402

real = Layer.forward


def forward(layer, x, cos_sin, attend, ranks):
    if ranks.rank == 1 and layer.number == 1:
        Path(os.environ["BATON_TEST_HELD"]).write_text(str(len(ranks._held)))
        if len(x) > int(os.environ["BATON_TEST_TOKENS"]):
            raise torch.OutOfMemoryError
    return real(layer, x, cos_sin, attend, ranks)


Layer.forward = forward
main()
