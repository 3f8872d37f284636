"""The gateway's side. A prompt's bytes are its tokens, and the guidance scales the colour."""

from baton.v1.stage_pb2 import DitWork, EncoderWork, Prompt, SizeChoice
from baton_gateway.planning.families import BasePrompter, Work, by_stage, named_values


class Prompter(BasePrompter):
    def __init__(self, checkpoint, pipeline):
        self.tasks = ["image"]
        self._pipeline = pipeline

    def work(self, request):
        ids = request.options["prompt"].encode()
        width, height = request.geometry.round_down(*request.size or (32, 32))
        works = [
            EncoderWork(prompt=Prompt(ids=list(ids), cache_salt=request.cache_salt)),
            EncoderWork(values=[named_values(gain=request.options.get("guidance", 1.0))]),
            DitWork(
                sizes=[SizeChoice(width=width, height=height)],
                steps=request.steps or 4,
                seed=request.seed,
                **request.output,
            ),
        ]
        return Work(stages=by_stage(self._pipeline, works), prompt_tokens=len(ids))
