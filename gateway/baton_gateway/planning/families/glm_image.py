"""GLM-Image's prompts. The AR stage writes a small grid of image tokens, and then the one that the DiT draws from.

In an edit, the input pictures' tokens are in the prompt, and there is no small grid.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from baton.config.checkpoint import Checkpoint
from baton.config.limits import NO_ID
from baton.config.topology import Pipeline
from baton.errors import invalid
from baton.rpc.tensors import RawTensor, to_message
from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import ArWork, DitWork, Instruction, NamedValues, Prompt, Sample
from baton_gateway.planning.families import Work, by_stage, diffusion, named_values
from baton_gateway.planning.families.glm_pictures import PIXELS, Pictures, token_grid
from baton_gateway.planning.families.pretrained import load_tokenizer
from baton_gateway.planning.input_images import Picture
from baton_gateway.planning.request import Request
from baton_gateway.planning.sampling import SamplingDefaults

Grid = tuple[int, int]  # the rows and columns of image tokens
Place = tuple[int, int, int]  # a token's M-RoPE position: time, row and column

_PREVIEW_SIDE = 16  # the tokens along the side of a square preview
_QUOTED = ("'([^']*)'", "“([^“”]*)”", '"([^"]*)"', "「([^「」]*)」")
_MAX_GLYPH_BYTES = 2048


class _Defaults(SamplingDefaults):
    top_k: int = 50  # transformers' own


def _places(grids: Sequence[Grid]) -> list[Place]:
    """Each grid starts, on all three axes, after the highest place of the one before it."""
    places: list[Place] = []
    start = 0
    for rows, columns in grids:
        places += [(start, start + y, start + x) for y, x in product(range(rows), range(columns))]
        start += max(rows, columns)
    return places


class Prompter(diffusion.Prompter):
    tokenizer_folder = "processor"

    def __init__(self, checkpoint: Checkpoint, pipeline: Pipeline) -> None:
        super().__init__(checkpoint, pipeline)
        self._glyph_tokenizer = load_tokenizer(checkpoint, "tokenizer")
        file = "vision_language_encoder/generation_config.json"
        defaults = checkpoint.parse(file, _Defaults) if checkpoint.find(file) else _Defaults()
        self._defaults = defaults.model_copy(update={"do_sample": True})
        self._codes = checkpoint.json("transformer/config.json")["prior_vq_quantizer_codebook_size"]
        self._image_id: int = checkpoint.json("vision_language_encoder/config.json").get("image_token_id", NO_ID)
        places_pictures = self._template("", pictures=1, grids=[]).count(self._image_id) == 1
        self._pictures = Pictures.of(checkpoint) if places_pictures else None
        self.tasks = ["image", "edit"] if self._pictures else ["image"]

    def guidance(self, request: Request) -> diffusion.Guidance:
        if request.negative_prompt:
            raise invalid("negative_prompt", "GLM-Image steers away from a picture with no prior, and takes none")
        scale = 1.5 if request.guidance is None else request.guidance
        return diffusion.Guidance(scale, diffusion.unconditional_text(request, scale))

    def work(self, request: Request) -> Work:
        text, guidance = self.text(request), self.guidance(request)
        pictures = self._read_pictures(request)
        dit, notices = self._dit_work(request, guidance, pictures)
        dit.values.extend(self._glyphs(own) for own in (text, guidance.negative) if own is not None)
        h, w = dit.sizes[0].height // PIXELS, dit.sizes[0].width // PIXELS
        preview = int(math.sqrt(h / w) * _PREVIEW_SIDE), int(math.sqrt(1 / (h / w)) * _PREVIEW_SIDE)
        prompt = self._prompt(text, pictures, grids=[(h, w)] if pictures else [preview, (h, w)])
        prompt.cache_salt = request.cache_salt
        ar = ArWork(
            prompt=prompt,
            script=[Instruction(sample=Sample(id_limit=self._codes))],
            sampling=self._defaults.merged_with(request),
            max_tokens=prompt.places.shape[0] - len(prompt.ids),
        )
        ar.sampling.like_torch = True
        return Work(
            stages=by_stage(self.pipeline, [ar, dit]),
            prompt_tokens=len(prompt.ids),
            first_part=pb.TEXT_PART_PRIOR,
            notices=notices,
        )

    def _read_pictures(self, request: Request) -> list[Picture]:
        if not request.has_images:
            return []
        if not self._pictures:
            raise invalid("images", "this checkpoint's processor is not made for input pictures")
        return self._pictures.read(request)

    def _dit_work(
        self, request: Request, guidance: diffusion.Guidance, pictures: Sequence[Picture]
    ) -> tuple[DitWork, tuple[str, ...]]:
        """Returns notices too. An edit that is given no size has that of its first picture, as the model reads it."""
        notices: tuple[str, ...] = ()
        if pictures and not (request.size or request.latents_shape):
            height, width, _ = pictures[0].views[0].shape
            request = replace(request, size=(width, height))
            if request.size != pictures[0].size:
                given = "{}x{}".format(*pictures[0].size)
                notices = (f"The picture is {given}, and this model edits it at {width}x{height}.",)
        dit = self.drawing(request, guidance)
        if pictures:
            dit.references.images.extend(to_message(picture.views[0]) for picture in pictures)
            dit.references.cache_salt = request.cache_salt
        return dit, notices + diffusion.size_notices(request, dit)

    def _prompt(self, text: str, pictures: Sequence[Picture], grids: Sequence[Grid]) -> Prompt:
        """`grids` are those that the model is to write, in order. The prompt's places include theirs."""
        template = self._template(text, len(pictures), grids)
        if pictures and template.count(self._image_id) != len(pictures):
            raise invalid("prompt", "spells the token that stands for a picture")
        prompt, unplaced = Prompt(), list(pictures)
        runs: list[Grid] = []  # a token of text is a grid of one
        for id_ in template:
            run = (1, 1)
            if unplaced and id_ == self._image_id:
                picture = unplaced.pop(0)
                run, for_tower = token_grid(picture), to_message(picture.views[1])
                start = len(prompt.ids)
                prompt.features.add(identity=picture.identity, start=start, length=math.prod(run), views=[for_tower])
            prompt.ids.extend([id_] * math.prod(run))
            runs.append(run)
        prompt.places.CopyFrom(to_message(RawTensor.of(np.array(_places([*runs, *grids]), np.int32))))
        return prompt

    def _template(self, text: str, pictures: int, grids: Sequence[Grid]) -> list[int]:
        """Has one token for each picture. It announces the grids in reverse, the picture's own first."""
        tokenizer = self.tokenizer
        content = [*[{"type": "image"}] * pictures, {"type": "text", "text": self.escaper.escape(text)}]
        turn = tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
        sizes = "".join(f"{tokenizer.grid_bos_token}{h} {w}{tokenizer.grid_eos_token}" for h, w in reversed(grids))
        return self.encode_template(turn + sizes + tokenizer.bos_token)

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
