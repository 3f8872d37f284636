"""What the zoo says about a checkpoint and about each way to draw with it."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

import diffusers as d

ARGUMENTS = {
    "prompt": {"prompt"},
    "negative_prompt": {"negative_prompt"},
    "size": {"width"},
    "guidance": {"guidance_scale", "true_cfg_scale", "guider"},
    "strength": {"strength"},
}


@functools.cache
def arguments_of(name):
    """The names that a class's call takes. Those of a Modular pipeline are its blocks' inputs, and its guider."""
    kind = getattr(d, name)
    if not issubclass(kind, d.ModularPipeline):
        return frozenset(inspect.signature(kind.__call__).parameters)
    blocks = getattr(d, kind.default_blocks_name)()
    return frozenset(blocks.input_names) | {spec.name for spec in blocks.expected_components if spec.name == "guider"}


@dataclass(frozen=True)
class Case:
    pipeline: str  # the class in diffusers
    task: str = "image"  # or "edit", "redraw", "inpaint"
    control: bool = False
    images: int = -1  # by default, none for "image" and one for the other tasks

    def __post_init__(self):
        if self.images < 0:
            object.__setattr__(self, "images", int(self.task != "image"))

    @property
    def lacks(self):
        """Which of prompt, negative_prompt, size, guidance and strength it does not take."""
        absent = {option for option, names in ARGUMENTS.items() if not names & arguments_of(self.pipeline)}
        return frozenset(absent | ({"strength"} if self.task in ("image", "edit") else set()))

    def __str__(self):
        return f"{self.pipeline}-{self.task}"


@dataclass(frozen=True)
class Entry:
    family: str
    make: Callable  # gives the pipeline that the checkpoint is saved as
    cases: tuple[Case, ...]
    controlnet: Callable | None = None  # gives a ControlNet for that pipeline
    options: dict = field(default_factory=dict)  # for every call
    sizes: tuple[str, str] = ("64x64", "96x64")
    patches: dict = field(default_factory=dict)  # "module.ATTRIBUTE": a value that spares work at 1024x1024
    unguided: float = 1  # the guidance that means none
    true_cfg: bool = False  # guidance is `true_cfg_scale`
    louder: str | None = None  # a pattern for the layers to scale up, where an input would otherwise hardly show


def siblings(prefix, control=False):
    """The cases of the three classes that have the usual names."""
    kinds = {"": "image", "Img2Img": "redraw", "Inpaint": "inpaint"}
    return tuple(Case(f"{prefix}{kind}Pipeline", task, control) for kind, task in kinds.items())
