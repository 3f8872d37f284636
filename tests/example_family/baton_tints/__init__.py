"""A family with three stages and no weights. It fills a picture with a colour that it works out from the prompt."""

from baton.config.families import FamilySpec
from baton.config.topology import Stage, chain_of

FAMILY = FamilySpec(
    name="tints",
    architectures=("TintsModel",),
    pipelines=(
        chain_of(
            "tints",
            Stage(id="letters", kind="encoder"),
            Stage(id="mixer", kind="encoder", bridge="letters2mixer"),
            Stage(id="painter", kind="dit", bridge="mixer2painter"),
        ),
    ),
    bridges={"letters2mixer": ("colours",), "mixer2painter": ("colour",)},
    prompter="baton_tints.prompter:Prompter",
    loader="baton_tints.models",
)
