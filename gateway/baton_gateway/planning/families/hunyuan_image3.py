"""HunyuanImage-3's work for each stage. After the template's opening, an image's sequence goes on:

    [reasoning] <answer> head, with no <answer> in the pretrain template
    reasoning: [<think> thought </think>] <recaption> caption </recaption>
    head:      <boi> <img_size_B> <img_ratio_i>

The unconditional row has <cfg> for the turns' text, the thought and the caption. With a negative prompt, that row is
instead the whole sequence that would draw the negative prompt, from the same images and with no reasoning.
"""

from dataclasses import replace
from typing import Literal

from PIL import Image
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from baton.config.checkpoint import Checkpoint
from baton.config.topology import Pipeline
from baton.errors import invalid
from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import ArWork, Choose, Cut, DitWork, Force, Instruction, Prompt, Sample, SizeChoice
from baton_gateway.planning import edits
from baton_gateway.planning.families import BasePrompter, Work, by_stage, refuse_true_cfg_scale
from baton_gateway.planning.families.hunyuan_system import SystemPrompts
from baton_gateway.planning.families.hunyuan_template import ImageConfig, Template, size_of
from baton_gateway.planning.families.hunyuan_views import Size, nearest, whole_latents
from baton_gateway.planning.families.sequence import Sequence
from baton_gateway.planning.hints import KnownWords
from baton_gateway.planning.input_images import Picture
from baton_gateway.planning.request import Request, SystemName, Turn
from baton_gateway.planning.sampling import SamplingDefaults, Share
from baton_gateway.planning.tokenizer import Tokenizer

_FIXED_SIZES = [(768, 1024), (720, 1280), (1024, 768), (1280, 720)]  # ratios 33 to 36, whatever the base size
_MODE_OF_TASK = {"image": "direct", "recaption": "recaption", "think_recaption": "think"}
_TAGS_OF_MODE = {"direct": [], "recaption": ["recaption"], "think": ["think", "recaption"]}


class _Config(ImageConfig):
    max_position_embeddings: PositiveInt
    cfg_distilled: bool = False
    use_meanflow: bool = False
    image_sizes: list[tuple[PositiveInt, PositiveInt]] | None = None  # Baton's key: (width, height) for each ratio


class _Defaults(SamplingDefaults):
    sequence_template: Literal["pretrain", "instruct"] = "pretrain"
    bot_task: Literal["image", "recaption", "think_recaption"] = "image"
    use_system_prompt: Literal["None"] | SystemName | None = None
    drop_think: bool = False
    do_sample: bool = True
    temperature: NonNegativeFloat = 0.6
    top_k: NonNegativeInt = 1024
    top_p: Share = 0.95
    max_new_tokens: PositiveInt = 2048  # the most to sample before an image
    diff_infer_steps: PositiveInt = 50
    diff_guidance_scale: float = 5.0
    flow_shift: PositiveFloat = 3.0
    known_words: KnownWords | None = None  # Baton's key


def scaled_sizes(base: int) -> list[tuple[int, int]]:
    """The 33 (width, height) of ratios 0 to 32, from the widest to the tallest."""
    tall = [(max(base - i * base // 16, base // 2) // 16 * 16, (base + i * base // 16) // 16 * 16) for i in range(17)]
    return sorted(tall + [(height, width) for width, height in tall[1:]], key=lambda size: size[1] / size[0])


def _force(ids: list[int], silent: bool = False) -> Instruction:
    return Instruction(force=Force(ids=ids, silent=silent))


class Prompter(BasePrompter):
    def __init__(self, checkpoint: Checkpoint, pipeline: Pipeline) -> None:
        self._config = config = checkpoint.parse("config.json", _Config)
        self._defaults = defaults = checkpoint.parse("generation_config.json", _Defaults)
        self._pipeline = pipeline
        self._kinds = {stage.kind for stage in pipeline.stages}
        self._instruct = defaults.sequence_template == "instruct"
        self.tokenizer = tokenizer = Tokenizer(checkpoint)
        self._tag = tag = tokenizer.special
        sizes = config.image_sizes or scaled_sizes(config.image_base_size) + _FIXED_SIZES
        self._sizes = [
            SizeChoice(token_id=tag(f"<img_ratio_{i}>"), width=width, height=height)
            for i, (width, height) in enumerate(sizes)
            if i < 33 or f"<img_ratio_{i}>" in tokenizer.specials
        ]
        self._by_size: dict[Size, SizeChoice] = {}
        for size in self._sizes:
            self._by_size.setdefault((size.width, size.height), size)
        ratios = {size: choice.token_id for size, choice in self._by_size.items()}
        self._template = Template(tokenizer, config, ratios, self._instruct)
        self._reader = edits.PictureReader()
        answer_tag = [tag("<answer>")]
        self._head = answer_tag + self._template.image_start if self._instruct else self._template.image_start
        self.bos_eos_ids = [tag("<|startoftext|>")], []
        draws = "dit" in self._kinds
        self.tasks = ["image" if draws else "text"]
        if self._instruct:
            self.tasks.append("chat")
        if config.vit:
            self.tasks += ["edit", *edits.REDRAWING_TASKS] if draws else ["describe"]
        if not draws:
            self.tasks.append("embed")
        self.special_tokens = [] if draws else list(tokenizer.specials)
        self.sizes = [(size.width, size.height) for size in self._sizes] if draws else []
        after_thought = pb.TEXT_PART_CAPTION if draws else pb.TEXT_PART_ANSWER
        parts = {"<think>": pb.TEXT_PART_THOUGHT, "</think>": after_thought, "<recaption>": pb.TEXT_PART_CAPTION}
        self.part_after = {tokenizer.specials[text]: part for text, part in parts.items() if text in tokenizer.specials}
        self._system_prompts = SystemPrompts(checkpoint, tokenizer, defaults.use_system_prompt)
        self.system_names = self._system_prompts.names

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text)

    def encode_special(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, trusted=True)

    def work(self, request: Request) -> Work:
        if "dit" not in self._kinds:
            return self._answer(request, self._template.pictures(request))
        if edits.task_of(request, self.tasks)[0] in edits.REDRAWING_TASKS:
            return self._redrawing(request)
        pictures = self._template.pictures(request)
        self._reader.remember(request)  # a uuid means the same picture in every task
        return replace(self._image(request, pictures), notices=self._hint(request))

    def _redrawing(self, request: Request) -> Work:
        """The picture is where the latents start, and is not in the prompt. There it would outweigh the text."""
        pictures = self._reader.read_to_redraw(request)
        if any(image.uuid and image.data for image in request.images.values()):
            self._template.pictures(request)  # a uuid means the same picture in every task
        turns = [replace(turn, images={}) for turn in request.turns]
        work = self._image(replace(request, turns=turns, size=request.size or pictures.images[0].size), {})
        assert work.dit
        notices = pictures.redraw(request, work.dit, default_strength=1)
        if pictures.mask:
            size = work.dit.sizes[0].width, work.dit.sizes[0].height
            mask = whole_latents(pictures.mask, self._config.grid(size)).resize(size, Image.Resampling.NEAREST)
            work.dit.redrawing.mask.CopyFrom(edits.as_tensor(mask))
        return replace(work, notices=notices + self._hint(request, redraws=True))

    def _opening(self, request: Request, pictures: dict[str, Picture], mode: str) -> Sequence:
        return self._template.opening(request, pictures, self._system_prompts.ids(request.template.system_name, mode))

    def _answer(self, request: Request, pictures: dict[str, Picture]) -> Work:
        sequence = self._opening(request, pictures, "answer")
        length = request.session_tokens + len(sequence)
        sample = self._sample(request, "<|endoftext|>", also_allowed=("<think>", "</think>", "<answer>", "</answer>"))
        ar = self._ar(request, sequence.prompt(request.cache_salt), [Instruction(sample=sample)])
        ar.max_tokens = self._token_budget(request, length, reserved=0, samples=True)
        text, hint = self.tokenizer.text_stream(sequence.ids), self._hint(request)
        return Work(
            stages=by_stage(self._pipeline, [ar]),
            prompt_tokens=length,
            text=text,
            first_part=pb.TEXT_PART_ANSWER,
            notices=hint,
        )

    def guidance_scales(self, request: Request) -> tuple[float]:
        return (self._defaults.diff_guidance_scale if request.guidance is None else request.guidance,)

    def _image(self, request: Request, pictures: dict[str, Picture]) -> Work:
        config, defaults = self._config, self._defaults
        refuse_true_cfg_scale(request)
        if "ar" not in self._kinds and "size" in request.options and request.size is None:
            raise invalid("size", f"this value needs an AR stage, and pipeline {self._pipeline.name} has none")
        mode = request.mode or (_MODE_OF_TASK[defaults.bot_task] if "ar" in self._kinds else "direct")
        tags = _TAGS_OF_MODE[mode]
        [guidance] = self.guidance_scales(request)
        sequence = self._opening(request, pictures, mode)
        tag_tokens = 2 * len(tags) + len(self._head) + 1
        min_sampled = 1 if tags else 0
        sizes = self._candidate_sizes(request, pictures, taken=len(sequence) + tag_tokens + min_sampled)
        lead, script = self._script(request, tags, [size.token_id for size in sizes], start=len(sequence))
        sequence.add(lead)
        unconditional = sequence if guidance > 1 and not config.cfg_distilled else None
        if request.negative_prompt:
            unconditional = self._negative_row(request, pictures, guidance, sizes)
        prompt = sequence.prompt(request.cache_salt, unconditional)

        reserved = tag_tokens - len(lead) + max(map(self._step_tokens, sizes))
        budget = self._token_budget(request, len(prompt.ids), reserved, samples=bool(tags))

        steps = request.steps or defaults.diff_infer_steps
        dit = DitWork(
            sizes=sizes,
            steps=steps,
            guidance=guidance,
            flow_shift=request.options.get("shift", defaults.flow_shift),
            seed=request.seed,
            **request.output,
        )
        if "ar" in self._kinds:
            ar = self._ar(request, prompt, script)
            ar.max_tokens = budget if request.max_tokens else min(budget, defaults.max_new_tokens)
            if not request.negative_prompt:
                ar.blank_id = self._tag("<cfg>")
            stages = by_stage(self._pipeline, [ar, dit])
        else:
            dit.prompt.CopyFrom(prompt)
            stages = by_stage(self._pipeline, [dit])
        first_part = pb.TEXT_PART_THOUGHT if mode == "think" else pb.TEXT_PART_CAPTION
        text = self.tokenizer.text_stream()
        return Work(stages=stages, prompt_tokens=len(prompt.ids), text=text, first_part=first_part)

    def _negative_row(
        self, request: Request, pictures: dict[str, Picture], guidance: float, sizes: list[SizeChoice]
    ) -> Sequence:
        if self._config.cfg_distilled:
            raise invalid("negative_prompt", "this model has its guidance built in, and no use for a negative prompt")
        if guidance <= 1:
            raise invalid("negative_prompt", f"needs a guidance above 1, and the guidance is {guidance}")
        images = {field: image for turn in request.turns for field, image in turn.images.items()}
        negative = replace(request, turns=[Turn("user", request.negative_prompt, images)], truncation=None)
        row = self._opening(negative, pictures, "direct")
        room = self._config.max_position_embeddings - len(self._head) - 1 - max(map(self._step_tokens, sizes))
        if len(row) > room:
            raise invalid("negative_prompt", f"makes {len(row)} tokens with the template; there is room for {room}")
        row.add(self._head)
        if len(sizes) == 1:
            row.add([sizes[0].token_id])
        return row

    def _step_tokens(self, size: SizeChoice) -> int:
        """The tokens that a denoise step appends to the prefix."""
        h, w = self._config.grid((size.width, size.height))
        tokens = 1 + h * w  # the timestep, and the image
        if self._config.cfg_distilled:
            tokens += 1
        if self._config.use_meanflow:
            tokens += 1
        return tokens

    def _candidate_sizes(self, request: Request, pictures: dict[str, Picture], taken: int) -> list[SizeChoice]:
        """The nearest size or, for auto, all that fit in the context beside `taken` tokens."""
        context = self._config.max_position_embeddings
        wanted = self._size_of_latents(request) if request.latent_shape else request.size
        if wanted is None and "ar" in self._kinds:
            fitting = [size for size in self._sizes if taken + self._step_tokens(size) <= context]
            return fitting or [min(self._sizes, key=self._step_tokens)]  # the prompt is then refused as too long
        wanted = wanted or (size_of([*pictures.values()][-1]) if pictures else (1, 1))
        size = self._by_size.get(wanted) if request.latent_shape else None
        size = size or self._by_size[nearest(list(self._by_size), wanted)]
        if (tokens := self._step_tokens(size)) >= context:
            raise invalid("size", f"{size.width}x{size.height} takes {tokens} tokens; the model's context is {context}")
        return [size]

    def _size_of_latents(self, request: Request) -> Size:
        sizes = [nearest(list(self._by_size), request.size)] if request.size else list(self._by_size)
        shapes = {request.geometry.latent_shape(*size): size for size in sizes}
        if request.latent_shape not in shapes:
            shape, size = (
                next(iter(shapes.items())) if request.size else min(shapes.items(), key=lambda pair: max(pair[1]))
            )
            problem = f"has the shape {list(request.latent_shape or ())}; {size[0]}x{size[1]} takes {list(shape)}"
            raise invalid("additional_information.latents", problem)
        return shapes[request.latent_shape]

    def _script(
        self, request: Request, tags: list[str], ratios: list[int], start: int
    ) -> tuple[list[int], list[Instruction]]:
        """The tokens that are known before the model's first pick, and the instructions from there on."""
        fixed = len(ratios) == 1
        head = self._head + ratios if fixed else self._head
        choice = [] if fixed else [Instruction(choose=Choose(ids=ratios))]
        if not tags:
            return head, choice
        script = []
        for name in tags:
            sample = self._sample(request, f"</{name}>")
            sample.closing_id = self._tag(f"</{name}>")
            script += [_force([self._tag(f"<{name}>")]), Instruction(sample=sample)]
        script += [_force(head, silent=fixed), *choice]
        if "think" in tags and self._defaults.drop_think:
            script.append(Instruction(cut=Cut(start=start, through_id=self._tag("</think>"))))
        return list(script[0].force.ids), script[1:]

    def _sample(self, request: Request, stop: str, also_allowed: tuple[str, ...] = ()) -> Sample:
        banned = [id_ for text, id_ in self.tokenizer.specials.items() if text != stop and text not in also_allowed]
        return Sample(
            stop_ids=[self._tag(stop), *request.stop_token_ids], banned_ids=banned, id_limit=self.tokenizer.id_limit
        )

    def _ar(self, request: Request, prompt: Prompt, script: list[Instruction]) -> ArWork:
        sampling = self._defaults.merged_with(request)
        return ArWork(prompt=prompt, script=script, sampling=sampling, shrink_to_fit=request.max_tokens is None)

    def _token_budget(self, request: Request, prompt_tokens: int, reserved: int, samples: bool) -> int:
        """How many tokens may be sampled, when the tags and the image take `reserved` more of the context."""
        context = self._config.max_position_embeddings
        room = context - reserved - prompt_tokens
        min_sampled = 1 if samples else 0
        if room < min_sampled:
            field = request.longest_field(prompt_tokens)
            limit = max(0, context - reserved - min_sampled)
            raise invalid(field, f"makes {prompt_tokens} tokens with the template; this model has room for {limit}")
        if not samples:
            return 0
        if request.max_tokens is None:
            return room
        if request.max_tokens > room:
            raise invalid("max_tokens", f"is {request.max_tokens}; after this prompt the model has room for {room}")
        return request.max_tokens

    def _hint(self, request: Request, redraws: bool = False) -> tuple[str, ...]:
        words = self._defaults.known_words
        text = request.turns[-1].content
        if not (words and isinstance(text, str)):
            return ()
        if redraws:
            hint = words.hint_for_redrawing(text)
        else:
            hint = words.hint(text, needs_object=not request.has_images, draws="dit" in self._kinds)
        return (hint,) if hint else ()
