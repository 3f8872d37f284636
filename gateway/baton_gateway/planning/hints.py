"""Advice for a prompt that a model with a small vocabulary cannot follow."""

import re
import unicodedata

from pydantic import BaseModel


class KnownWords(BaseModel):
    objects: list[str]
    settings: list[str]
    shapes: list[str]
    filler: list[str]

    def hint(self, prompt: str, needs_object: bool = True) -> str | None:
        words = dict.fromkeys(re.findall(r"\w+", unicodedata.normalize("NFKC", prompt).lower()))
        known = {*self.objects, *self.settings, *self.shapes, *self.filler}
        if unknown := [word[:30] for word in words if word not in known]:
            more = ", ..." if len(unknown) > 8 else ""
            problem = f"This model does not know: {', '.join(unknown[:8])}{more}."
        elif needs_object and words.keys().isdisjoint(self.objects):
            problem = "The prompt names no object that this model knows."
        else:
            return None
        lists = {"Objects": self.objects, "Settings": self.settings, "Shapes": self.shapes}
        return " ".join([problem, *(f"{title}: {', '.join(entries)}." for title, entries in lists.items())])
