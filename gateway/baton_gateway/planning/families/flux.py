"""FLUX.1's prompts. Both encoders see their padding."""

from dataclasses import replace
from types import MappingProxyType

import structlog

from baton.config.checkpoint import Checkpoint
from baton.config.topology import Pipeline
from baton_gateway.planning.families import Work, diffusion, named_values
from baton_gateway.planning.families.pretrained import Escaper, load_tokenizer
from baton_gateway.planning.request import Request

log = structlog.get_logger()

_SCHNELL_STEPS = 4
_NO_GUIDANCE = "This FLUX.1 has no built-in guidance, so guidance has no effect. true_cfg_scale gives real guidance."


def _pad_or_truncate(length: int, ids: list[int], after: list[int], padding: int) -> list[int]:
    """Pads or truncates `ids` to `length`. They end in `after`, and still do when they are truncated."""
    if len(ids) > length:
        return ids[: length - len(after)] + after
    return ids + [padding] * (length - len(ids))


class Prompter(diffusion.Prompter):
    steps = 28
    tokenizer_folder = "tokenizer_2"
    strengths = MappingProxyType({"redraw": 0.6, "inpaint": 0.6})

    def __init__(self, checkpoint: Checkpoint, pipeline: Pipeline) -> None:
        super().__init__(checkpoint, pipeline)
        self._clip = load_tokenizer(checkpoint, "tokenizer")
        self._clip_escaper = Escaper(self._clip)
        self._embeds_guidance = checkpoint.json("transformer/config.json").get("guidance_embeds", False)
        if not self._embeds_guidance and diffusion.fixed_shift(checkpoint) == 1:
            self.steps = _SCHNELL_STEPS
            log.info("the checkpoint is configured as FLUX.1-schnell is, so it has that recipe", steps=self.steps)

    def guidance(self, request: Request) -> diffusion.Guidance:
        if not self._embeds_guidance and request.negative_prompt and request.true_cfg_scale is None:
            return diffusion.Guidance(
                request.guidance or 1, diffusion.unconditional_text(request, request.guidance or 1)
            )
        scale = request.true_cfg_scale or 1
        embedded = 3.5 if request.guidance is None else request.guidance
        return diffusion.Guidance(scale, diffusion.unconditional_text(request, scale, field="true_cfg_scale"), embedded)

    def row(self, text: str) -> list[int]:
        return self.encode_template(self.escaper.escape(text))

    def cut(self, ids: list[int]) -> list[int]:
        return _pad_or_truncate(diffusion.TEXT_TOKENS, ids, self.bos_eos_ids[1], self.tokenizer.pad_token_id)

    def work(self, request: Request) -> Work:
        work = super().work(request)
        guidance = self.guidance(request)
        negative = guidance.negative
        if not self._embeds_guidance and (request.guidance or 0) > 1 and request.guidance != guidance.scale:
            work = replace(work, notices=(*work.notices, _NO_GUIDANCE))
        assert work.encoder and work.dit
        texts = [self.text(request)] if negative is None else [self.text(request), negative]
        for text in texts:
            work.encoder.values.append(named_values(clip_ids=self._for_clip(text)))
            work.dit.values.append(named_values(guidance=float(guidance.embedded)))
        return work

    def _for_clip(self, text: str) -> list[int]:
        escaper = self._clip_escaper
        before, after = escaper.bos_eos_ids
        ids = before + escaper.encode(escaper.escape(text)) + after
        return _pad_or_truncate(self._clip.model_max_length, ids, after, self._clip.pad_token_id)
