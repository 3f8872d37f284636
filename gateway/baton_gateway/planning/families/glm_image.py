"""GLM-Image's prompts. The AR stage writes a small grid of image tokens, and then the one that the DiT draws from."""

import math
import re
from itertools import product

import numpy as np

from baton.config.checkpoint import Checkpoint
from baton.config.topology import Pipeline
from baton.errors import invalid
from baton.rpc.tensors import RawTensor, to_message
from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import ArWork, Instruction, NamedValues, Prompt, Sample
from baton_gateway.planning.families import Work, by_stage, diffusion, named_values
from baton_gateway.planning.families.pretrained import load_tokenizer
from baton_gateway.planning.request import Request
from baton_gateway.planning.sampling import SamplingDefaults

_PIXELS = 32  # along the side of one image token
_PREVIEW_SIDE = 16  # the tokens along the side of a square preview
_QUOTED = ("'([^']*)'", "“([^“”]*)”", '"([^"]*)"', "「([^「」]*)」")
_MAX_GLYPH_BYTES = 2048


class _Defaults(SamplingDefaults):
    top_k: int = 50  # transformers' own


class Prompter(diffusion.Prompter):
    tokenizer_folder = "processor"

    def __init__(self, checkpoint: Checkpoint, pipeline: Pipeline) -> None:
        super().__init__(checkpoint, pipeline)
        self._glyph_tokenizer = load_tokenizer(checkpoint, "tokenizer")
        file = "vision_language_encoder/generation_config.json"
        defaults = checkpoint.parse(file, _Defaults) if checkpoint.find(file) else _Defaults()
        self._defaults = defaults.model_copy(update={"do_sample": True})
        self._codes = checkpoint.json("transformer/config.json")["prior_vq_quantizer_codebook_size"]

    def guidance(self, request: Request) -> diffusion.Guidance:
        if request.negative_prompt:
            raise invalid("negative_prompt", "GLM-Image steers away from a picture with no prior, and takes none")
        scale = 1.5 if request.guidance is None else request.guidance
        return diffusion.Guidance(scale, diffusion.unconditional_text(request, scale))

    def work(self, request: Request) -> Work:
        text, guidance = self.text(request), self.guidance(request)
        dit = self.drawing(request, guidance)
        dit.values.extend(self._glyphs(own) for own in (text, guidance.negative) if own is not None)
        h, w = dit.sizes[0].height // _PIXELS, dit.sizes[0].width // _PIXELS
        preview = int(math.sqrt(h / w) * _PREVIEW_SIDE), int(math.sqrt(1 / (h / w)) * _PREVIEW_SIDE)
        ids = self._opening(text, [(h, w), preview])
        places = [(index,) * 3 for index in range(len(ids))]
        start = len(ids)
        for rows, columns in (preview, (h, w)):
            places += [(start, start + y, start + x) for y, x in product(range(rows), range(columns))]
            start += max(rows, columns)
        ar = ArWork(
            prompt=Prompt(ids=ids, cache_salt=request.cache_salt, places=to_message(RawTensor.of(np.int32(places)))),  # type: ignore[arg-type]
            script=[Instruction(sample=Sample(id_limit=self._codes))],
            sampling=self._defaults.merged_with(request),
            max_tokens=len(places) - len(ids),
        )
        ar.sampling.like_torch = True
        return Work(
            stages=by_stage(self.pipeline, [ar, dit]),
            prompt_tokens=len(ids),
            first_part=pb.TEXT_PART_PRIOR,
            notices=diffusion.size_notices(request, dit),
        )

    def _opening(self, text: str, grids: list[tuple[int, int]]) -> list[int]:
        tokenizer = self.tokenizer
        turns = [{"role": "user", "content": [{"type": "text", "text": self.escaper.escape(text)}]}]
        sizes = "".join(f"{tokenizer.grid_bos_token}{h} {w}{tokenizer.grid_eos_token}" for h, w in grids)
        return self.encode_template(tokenizer.apply_chat_template(turns, tokenize=False) + sizes + tokenizer.bos_token)

    def _glyphs(self, text: str) -> NamedValues:
        """Tokenizes the prompt's quoted texts, which the picture is to show.

        As in training, an even number of texts has a padding token before each.
        """
        words = [word for pattern in _QUOTED for word in re.findall(pattern, text)] or [""]
        if (size := sum(len(word.encode()) + 2 for word in words)) > _MAX_GLYPH_BYTES:
            raise invalid("prompt", f"has {size} bytes in quotes; the limit is {_MAX_GLYPH_BYTES}")
        before = [self._glyph_tokenizer.pad_token_id] if len(words) % 2 == 0 else []
        rows = [before + self._glyph_tokenizer.encode(word, split_special_tokens=True) for word in words]
        return named_values(glyph_ids=[id_ for row in rows for id_ in row], glyph_lengths=[len(row) for row in rows])
