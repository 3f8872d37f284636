"""The interface between the DiT stage and the code that denoises.

`BlockRunner` steps a hand-written family's blocks. `StockRunner` pauses and resumes one of diffusers' own pipelines.
The stage, its scheduler and its jobs know only these two protocols.
"""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import PIL.Image
from torch import Tensor

from baton.v1.stage_pb2 import DitInfo, DitWork, SizeChoice
from baton_services.backends.lora import Scales
from baton_services.models.interfaces import Reader, Tensors


class ImageState(Protocol):
    """The state of one image during denoising. Only the engine thread touches it."""

    computed: list[float]  # for each step so far, the share of the model that ran in it
    # Once it is a list, the image adds what another worker needs to get as far with no pass. The job takes entries out.
    journal: list[Any] | None
    refills: set[int]  # the passes of an earlier worker's journal that run again, to fill a cache

    @property
    def is_replaying(self) -> bool:
        """True when the next pass is one that an earlier worker has taken."""

    @property
    def latents(self) -> Tensor: ...

    @property
    def total(self) -> int:
        """The steps that it takes in all. A strength below 1 leaves out some of the request's."""

    @property
    def notices(self) -> Sequence[str]: ...

    @property
    def done(self) -> bool: ...

    @property
    def will_skip(self) -> bool:
        """True when the next pass is sure to be cheap."""

    @property
    def denoised(self) -> Any:
        """The last step's guess at the finished image, for `Runner.decode`."""

    @property
    def result(self) -> Any:
        """The input of `Runner.decode`, once the image is done."""

    @property
    def measured(self) -> list[dict[str, list[float]]]:
        """What each of its step caches measured for a calibration."""

    def advance(self, prediction: Any) -> None:
        """Takes a step with this image's output from `Runner.predict`."""

    def resume(self, journal: Sequence[Any]) -> None:
        """Takes the entries of an earlier worker's journal, before its own first pass."""

    def skip_step(self) -> bool:
        """Takes the next step if that needs no pass, and says whether it did."""

    def close(self) -> None:
        """Frees what it holds beside tensors. It may be unfinished."""


class Runner(Protocol):
    @property
    def model(self) -> Reader: ...

    def describe(self) -> DitInfo: ...

    def check(self, work: DitWork) -> None:
        """Refuses work that it cannot do."""

    def image_bytes(self, work: DitWork, size: SizeChoice, rows: int) -> int:
        """The memory that one image with so many guidance rows holds between steps."""

    def batch_key(self, size: SizeChoice) -> Hashable:
        """Images with equal keys can share a pass."""

    def start(self, work: DitWork, size: SizeChoice, rows: Sequence[Tensors], scales: Scales) -> Sequence[ImageState]:
        """Makes the request's images. `rows` has each guidance row's named tensors."""

    def predict(self, states: Sequence[Any]) -> Sequence[Any]:
        """One pass, with a prediction for each image. It changes nothing, so a pass that fails can be tried again."""

    def decode(self, result: Any) -> PIL.Image.Image:
        """Makes the picture from a result or a preview's latents. It runs off the engine thread."""


def seeds_of(work: DitWork) -> list[int]:
    return [(work.seed + index) % 2**64 for index in range(work.n)]


def pixels_of(size: SizeChoice) -> int:
    return size.width * size.height * max(1, size.frames)
