"""HunyuanImage-3's sequence, up to where the model's turn starts.

    instruct:  <|startoftext|> [system "\\n\\n"] turn... "Assistant: "
    turn:      "User: " image... text "\\n\\n", or "Assistant: " <answer> image... text </answer> "\\n\\n"
    pretrain:  <|startoftext|> [system] image... text
    image:     <boi> <img_size_B> <img_ratio_i> <timestep> VAE tokens <joint_img_sep> vision tokens <eoi>

Each piece is tokenized by itself. The blanked row has <cfg> for the turns' text.
"""

from dataclasses import replace
from itertools import groupby
from typing import Any

from PIL import Image
from pydantic import BaseModel, PositiveInt

from baton.errors import invalid
from baton_gateway.planning.families import hunyuan_views
from baton_gateway.planning.families.hunyuan_views import Size
from baton_gateway.planning.families.sequence import Sequence, truncated
from baton_gateway.planning.input_images import InputImages, Picture
from baton_gateway.planning.request import Request, Turn
from baton_gateway.planning.tokenizer import Tokenizer


class _Processor(BaseModel):
    max_num_patches: PositiveInt = 256
    patch_size: PositiveInt = 16
    resample: Image.Resampling = Image.Resampling.BILINEAR


class ImageConfig(BaseModel):
    image_base_size: PositiveInt = 1024
    vae_downsample_factor: tuple[PositiveInt, PositiveInt] = (16, 16)
    vit: dict[str, Any] | None = None
    vit_processor: _Processor = _Processor()

    def grid(self, size: Size) -> tuple[int, int]:
        return size[1] // self.vae_downsample_factor[0], size[0] // self.vae_downsample_factor[1]


def size_of(picture: Picture) -> Size:
    height, width, _ = picture.views[0].shape
    return width, height


class Template:
    def __init__(self, tokenizer: Tokenizer, config: ImageConfig, ratios: dict[Size, int], instruct: bool) -> None:
        """`ratios` has the token of each size."""
        self._tag, self._encode = tokenizer.special, tokenizer.encode
        self._image_token_id = tokenizer.specials.get("<img>", -1)
        self._config = config
        self._ratios = ratios
        self._instruct = instruct
        self._pictures = InputImages(self._views)
        self.image_start = [self._tag("<boi>"), self._tag(f"<img_size_{config.image_base_size}>")]

    def pictures(self, request: Request) -> dict[str, Picture]:
        """Returns the request's preprocessed images by field name, in the prompt's order."""
        images = {field: image for turn in request.turns for field, image in turn.images.items()}
        return self._pictures.get_all(images, request.cache_salt)

    def opening(self, request: Request, pictures: dict[str, Picture], default_system: list[int]) -> Sequence:
        sequence = Sequence(self._tag("<cfg>"))
        add_special = request.add_special_tokens is not False
        chats = add_special and self._instruct and not request.template.plain
        if request.resume:
            if chats:
                sequence.add(self._encode("\n\n"))
        elif add_special and request.template.plain:
            sequence.add([self._tag("<|startoftext|>")])
        elif add_special:
            system = default_system if request.system is None else self._encode(request.system)
            sequence.add([self._tag("<|startoftext|>"), *system])
            if chats and system:
                sequence.add(self._encode("\n\n"))
        turns = self._truncated(request)
        for turn in turns:
            before, after = self._role_affixes(turn.role) if chats else ([], [])
            sequence.add(before)
            self._add_turn(sequence, turn, [pictures[field] for field in turn.images])
            if turn is turns[-1] and request.template.continue_final_message:
                return sequence
            sequence.add(after)
        if chats:
            sequence.add(self._encode("Assistant: "))
        return sequence

    def _truncated(self, request: Request) -> list[Turn]:
        """Truncates the turns. The <img> placeholders among a prompt's ids are kept, as their images are."""
        ids, cut = request.turns[0].content, request.truncation
        if not (cut and isinstance(ids, list)):
            return truncated(request.turns, cut, self._encode)
        kept = set(cut.cut([i for i, id_ in enumerate(ids) if id_ != self._image_token_id], cut.tokens))
        return [
            replace(request.turns[0], content=[x for i, x in enumerate(ids) if i in kept or x == self._image_token_id])
        ]

    def _role_affixes(self, role: str) -> tuple[list[int], list[int]]:
        """What goes before and after a turn's text."""
        encode = self._encode
        if role == "user":
            return encode("User: "), encode("\n\n")
        if role == "assistant":
            return [*encode("Assistant: "), self._tag("<answer>")], [self._tag("</answer>"), *encode("\n\n")]
        raise invalid("messages", f"this model takes user and assistant turns after one system message, got {role!r}")

    def _add_turn(self, sequence: Sequence, turn: Turn, pictures: list[Picture]) -> None:
        content = self._encode(turn.content) if isinstance(turn.content, str) else turn.content
        mark = self._image_token_id
        if not (isinstance(content, list) and mark in content):
            for picture in pictures:
                self._add_image(sequence, picture)
            return sequence.add_content(content)
        if (marks := content.count(mark)) != len(pictures):
            raise invalid("prompt_token_ids", f"has {marks} <img> tokens for {len(pictures)} images")
        waiting = iter(pictures)
        for is_mark, run in groupby(content, lambda token: token == mark):
            tokens = list(run)
            if is_mark:
                for _ in tokens:
                    self._add_image(sequence, next(waiting))
            else:
                sequence.add_content(tokens)

    def _add_image(self, sequence: Sequence, picture: Picture) -> None:
        tag = self._tag
        h, w = self._config.grid(size_of(picture))
        latent = [tag("<img>")] * (h * w)
        seen = [tag("<img>")] * self._config.vit_processor.max_num_patches
        sequence.add([*self.image_start, self._ratios[size_of(picture)]])
        sequence.add_image(picture, [tag("<timestep>"), *latent, tag("<joint_img_sep>"), *seen])
        sequence.add([tag("<eoi>")])

    def _views(self, picture: Image.Image) -> list[Image.Image]:
        tower = self._config.vit_processor
        return [
            hunyuan_views.for_vae(picture, hunyuan_views.nearest(list(self._ratios), picture.size)),
            picture.resize(
                hunyuan_views.tower_size(picture.size, tower.patch_size, tower.max_num_patches), tower.resample
            ),
        ]
