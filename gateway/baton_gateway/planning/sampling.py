"""Merges a request's sampling options with the defaults in the model's `generation_config.json`."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from baton.v1.stage_pb2 import Sampling
from baton_gateway.planning.request import Request

Share = Annotated[float, Field(ge=0, le=1)]


class SamplingDefaults(BaseModel):
    do_sample: bool = False
    temperature: NonNegativeFloat = 1
    top_k: NonNegativeInt = 0
    top_p: Share = 1
    min_p: Share = 0
    repetition_penalty: PositiveFloat = 1

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, keys: Any) -> Any:
        return {key: value for key, value in keys.items() if value is not None} if isinstance(keys, dict) else keys

    def merged_with(self, request: Request) -> Sampling:
        values = self.model_dump(include=set(SamplingDefaults.model_fields) - {"do_sample"})
        # A request that narrows the sampling asks for sampling, even from a model that is greedy by default.
        if not self.do_sample and request.sampling.keys().isdisjoint(["top_k", "top_p", "min_p"]):
            values["temperature"] = 0
        return Sampling(**values | request.sampling, seed=request.seed)
