"""A filter, as a stack file names it. docs/safeguards.md explains them."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from baton.config.strict import Strict, listed

Checked = Literal["prompts", "images", "results"]


class Filter(Strict):
    checks: Annotated[tuple[Checked, ...], BeforeValidator(listed), Field(min_length=1)]
    model: Annotated[str, Field(min_length=1)] | None = None  # a transformers classifier's hub name or folder
    revision: Annotated[str, Field(min_length=1)] | None = None
    labels: Annotated[tuple[str, ...], BeforeValidator(listed)] = ()  # those that block
    threshold: Annotated[float, Field(gt=0, le=1)] = 0.5
    plugin: Annotated[str, Field(min_length=1)] | None = None  # an entry point of the group baton.filters

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if (self.model is None) == (self.plugin is None):
            raise ValueError("a filter needs either a model or a plugin")
        if self.model and not self.labels:
            raise ValueError("a filter with a model needs the labels that block")
        if self.plugin and (self.labels or self.revision or self.threshold != 0.5):
            raise ValueError("labels, threshold and revision would do nothing for a plugin")
        return self
