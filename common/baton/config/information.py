"""The keys of `additional_information` that a DiT stage reads. The gateway checks them with the same code."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from baton.config.options import range_of
from baton.errors import invalid
from baton.rpc.tensors import read_floats
from baton.v1.gateway_pb2 import Information

DIT_KEYS = ("latents", "sigmas")
Values = Mapping[str, Information]


def check_keys(values: Values, known: tuple[str, ...]) -> None:
    for key in sorted(values):
        if key not in known:
            reads = ", ".join(known) or "none"
            raise invalid("additional_information", f"unknown key {key[:40]!r}; this pipeline reads {reads}")
        if values[key].WhichOneof("value") is None:
            raise invalid(f"additional_information.{key}", "must be a tensor or a list")


def initial_latents(values: Values) -> NDArray[np.float32] | None:
    if "latents" not in values:
        return None
    field = "additional_information.latents"
    if not values["latents"].HasField("tensor"):
        raise invalid(field, "must be a tensor")
    return read_floats(field, values["latents"].tensor)


def shape_of_one(shape: tuple[int, ...], rank: int, n: int) -> tuple[int, ...]:
    """Checks that the given latents are for `n` images, and returns the shape of one image's, which has `rank` axes.

    The latents of a single image need no batch axis.
    """
    if len(shape) not in (rank, rank + 1):
        problem = f"must have {rank} dimensions, or one more in front for the images, got {list(shape)}"
        raise invalid("additional_information.latents", problem)
    images = shape[0] if len(shape) > rank else 1
    if images != n:
        raise invalid("n", f"is {n}, and the latents are for {images} images")
    return shape[-rank:]


def sigmas_of(values: Values) -> list[float] | None:
    """Returns the request's sigmas, if any: the noise level before each step, and then 0."""
    if "sigmas" not in values:
        return None
    field = "additional_information.sigmas"
    given = values["sigmas"]
    max_steps = int(range_of("steps")[1])
    if given.HasField("tensor"):
        levels = read_floats(field, given.tensor)
        sigmas = levels[: max_steps + 2].tolist() if levels.ndim == 1 else []
    else:
        entries = given.list.values[: max_steps + 2]
        numeric = all(entry.HasField("number_value") for entry in entries)
        sigmas = [entry.number_value for entry in entries] if numeric else []
    if sigmas[-1:] != [0]:
        sigmas.append(0.0)
    if not (1 < len(sigmas) <= max_steps + 1 and sigmas[0] <= 1 and all(a > b for a, b in pairwise(sigmas))):
        raise invalid(field, f"must be 1 to {max_steps} numbers that fall, from 1 or less towards 0")
    return sigmas
