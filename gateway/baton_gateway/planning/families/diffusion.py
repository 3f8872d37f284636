"""What the prompters of the families in diffusers' layout share.

Their defaults are those of diffusers' pipelines, or the publisher's for a checkpoint that is known to be distilled.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

from baton.config.checkpoint import Checkpoint
from baton.config.topology import Pipeline
from baton.errors import invalid
from baton.v1.stage_pb2 import DitWork, EncoderWork, Prompt, SizeChoice
from baton_gateway.planning import edits
from baton_gateway.planning.families import BasePrompter, Work, by_stage, refuse_true_cfg_scale
from baton_gateway.planning.families.pretrained import Escaper, load_tokenizer
from baton_gateway.planning.request import Request

TEXT_TOKENS = 512  # the most text tokens that a DiT attends to
_DEFAULT_SIZE = (1024, 1024)
_MAX_PIXELS = 4096 * 4096
_MAX_REDRAWN_PIXELS = 1152 * 1024  # with no size given. The usual sizes of about a megapixel all stay as they are


@dataclass(frozen=True)
class Guidance:
    scale: float  # 1 is none
    negative: str | None = None  # the unconditional row's text. None when there is one row
    embedded: float = 0
    notices: tuple[str, ...] = ()


class Prompter(BasePrompter):
    """The base of these prompters. A family overrides `guidance`, and either `row` or the whole of `work`."""

    steps = 50
    tokenizer_folder = "tokenizer"
    drop = 0  # see `EncoderWork.drop`
    strengths: Mapping[str, float] = MappingProxyType({})  # the default of each task that starts from a picture

    def __init__(self, checkpoint: Checkpoint, pipeline: Pipeline) -> None:
        self.tokenizer = load_tokenizer(checkpoint, self.tokenizer_folder)
        self.escaper = Escaper(self.tokenizer)
        self.bos_eos_ids = self.escaper.bos_eos_ids
        self.tasks = ["image", *self.strengths]
        self.pipeline = pipeline
        self._reader = edits.PictureReader()

    def guidance(self, request: Request) -> Guidance:
        raise NotImplementedError

    def guidance_scales(self, request: Request) -> tuple[float, float]:
        guidance = self.guidance(request)
        return guidance.scale, guidance.embedded

    def row(self, text: str) -> list[int]:
        """Returns the encoder's token ids for a user's text, before truncation."""
        raise NotImplementedError

    def encode(self, text: str) -> list[int]:
        return self.escaper.encode(self.escaper.escape(text))

    def encode_template(self, template: str) -> list[int]:
        return self.bos_eos_ids[0] + self.escaper.encode(template) + self.bos_eos_ids[1]

    def cut(self, ids: list[int]) -> list[int]:
        return ids[: self.drop + TEXT_TOKENS]

    def work(self, request: Request) -> Work:
        guidance = self.guidance(request)
        texts = {"prompt": self.text(request), "negative_prompt": guidance.negative}
        rows = {field: self.row(text) for field, text in texts.items() if text is not None}
        notices = tuple(
            f"The {field} has {len(ids) - self.drop} tokens, and this model reads the first {TEXT_TOKENS}."
            for field, ids in rows.items()
            if len(ids) > self.drop + TEXT_TOKENS
        )
        own, *other = map(self.cut, rows.values())
        prompt = Prompt(ids=own, unconditional_ids=other[0] if other else [], cache_salt=request.cache_salt)
        encoder = EncoderWork(prompt=prompt, drop=self.drop)
        tokens = min(len(rows["prompt"]), len(own))
        negative_tokens = min(len(rows.get("negative_prompt", ())), len(prompt.unconditional_ids))
        if request.has_images and self.strengths:
            dit, dit_notices = self._redrawing(request, guidance)
        else:
            dit = self.drawing(request, guidance)
            dit_notices = size_notices(request, dit)
        return Work(
            stages=by_stage(self.pipeline, [encoder, dit]),
            prompt_tokens=tokens,
            notices=notices + guidance.notices + dit_notices,
            unpadded_negative=negative_tokens,
        )

    def text(self, request: Request) -> str:
        """Returns the prompt's text, and refuses the options that these models do not support."""
        for field, given in (
            (request.field, request.field != "prompt"),
            ("system", request.system),
            ("mode", request.mode not in (None, "direct")),
            ("add_special_tokens", request.add_special_tokens is False),
            ("max_tokens", request.max_tokens),
            ("stop_token_ids", request.stop_token_ids),
        ):
            if given:
                raise invalid(
                    field, f"pipeline {self.pipeline.name} draws from a plain prompt, and has no use for this"
                )
        text = str(request.turns[0].content)
        if request.truncation and len(ids := self.encode(text)) > request.truncation.tokens:
            return self.tokenizer.backend_tokenizer.decode(request.truncation.cut(ids, request.truncation.tokens))
        return text

    def drawing(self, request: Request, guidance: Guidance) -> DitWork:
        width, height = self._size(request)
        return DitWork(
            sizes=[SizeChoice(width=width, height=height)],
            steps=request.steps or self.steps,
            guidance=guidance.scale,
            flow_shift=request.options.get("shift"),
            seed=request.seed,
            **request.output,
        )

    def _redrawing(self, request: Request, guidance: Guidance) -> tuple[DitWork, tuple[str, ...]]:
        """The DiT's work for a request with a picture, and notices."""
        pictures = self._reader.read_to_redraw(request)
        fitted = edits.fitted(pictures.images[0].size, _MAX_REDRAWN_PIXELS, request.geometry.size_multiple)
        dit = self.drawing(replace(request, size=request.size or fitted), guidance)
        task, _ = edits.task_of(request, self.tasks)
        notices = pictures.redraw(request, dit, self.strengths[task])
        return dit, notices if dit.HasField("overlay") else notices + size_notices(request, dit)

    def _size(self, request: Request) -> tuple[int, int]:
        geometry, shape = request.geometry, request.latent_shape
        wanted = request.size or (geometry.size_of(shape) if shape else _DEFAULT_SIZE)
        width, height = geometry.round_down(*wanted)
        unit = geometry.size_multiple
        fitting = geometry.latent_shape(width, height)
        if shape and shape != fitting:
            problem = f"has the shape {list(shape)}; {width}x{height} takes {list(fitting)}"
            raise invalid("additional_information.latents", problem)
        if not 0 < width * height <= _MAX_PIXELS:
            raise invalid(
                "size", f"needs sides of {unit} or more and at most {_MAX_PIXELS} pixels, got {wanted[0]}x{wanted[1]}"
            )
        return width, height


def fixed_shift(checkpoint: Checkpoint) -> float | None:
    """The scheduler's shift, unless that changes with the picture's size. It tells some distilled checkpoints apart."""
    config = checkpoint.json("scheduler/scheduler_config.json")
    return None if config.get("use_dynamic_shifting") else config.get("shift", 1)


def size_notices(request: Request, dit: DitWork) -> tuple[str, ...]:
    drawn = dit.sizes[0]
    if request.size in (None, (drawn.width, drawn.height)):
        return ()
    unit = request.geometry.size_multiple
    return (f"This model's sides are multiples of {unit}, so it draws {drawn.width}x{drawn.height}.",)


def unconditional_text(
    request: Request, scale: float, threshold: float = 1, default: str = "", field: str = "guidance"
) -> str | None:
    """Returns the unconditional row's text, or None when `scale` is at most `threshold` and there is no such row.

    `default` is the text for a request with no negative prompt.
    """
    if field != "true_cfg_scale":
        refuse_true_cfg_scale(request)
    if scale > threshold:
        return request.options.get("negative_prompt", default)
    if request.negative_prompt:
        raise invalid("negative_prompt", f"needs a {field} above {threshold}, and the {field} is {scale}")
    return None
