"""Z-Image's prompts."""

from baton_gateway.planning.families import diffusion
from baton_gateway.planning.request import Request


class Prompter(diffusion.Prompter):
    def guidance(self, request: Request) -> diffusion.Guidance:
        """Chooses the guidance. Z-Image's scale is 0 for none, where the DiT stage's is 1."""
        scale = 5 if request.guidance is None else request.guidance
        return diffusion.Guidance(1 + scale, diffusion.unconditional_text(request, scale, threshold=0))

    def row(self, text: str) -> list[int]:
        turns = [{"role": "user", "content": self.escaper.escape(text)}]
        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": True}
        return self.encode_template(self.tokenizer.apply_chat_template(turns, **options))
