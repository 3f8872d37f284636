"""Advice for a prompt that a model with a small vocabulary cannot follow."""

import re
import unicodedata

from pydantic import BaseModel

_ASKING = {"what", "describe"}
_POINTING = {"it", "this", "that", "same", "background"}


def _words(prompt: str) -> dict[str, None]:
    """Each word once, in the prompt's order."""
    return dict.fromkeys(re.findall(r"\w+", unicodedata.normalize("NFKC", prompt).lower()))


class KnownWords(BaseModel):
    objects: list[str]
    settings: list[str]
    shapes: list[str]
    filler: list[str]

    def hint(self, prompt: str, needs_object: bool = True, draws: bool = False) -> str | None:
        """A prompt `needs_object` when no image comes with it."""
        words = _words(prompt)
        names_object = not words.keys().isdisjoint(self.objects)
        if draws and not names_object and words.keys() & _ASKING:
            return "This model draws, and answers no questions. Send the picture to a model with the task describe."
        if needs_object and not names_object and words.keys() & (_ASKING | _POINTING):
            return "The prompt speaks of a picture, and none came with it. Send the picture as an input image."
        known = {*self.objects, *self.settings, *self.shapes, *self.filler}
        if unknown := [word[:30] for word in words if word not in known]:
            more = ", ..." if len(unknown) > 8 else ""
            problem = f"This model does not know: {', '.join(unknown[:8])}{more}."
        elif needs_object and not names_object:
            problem = "The prompt names no object that this model knows."
        else:
            return None
        lists = {"Objects": self.objects, "Settings": self.settings, "Shapes": self.shapes}
        return " ".join([problem, *(f"{title}: {', '.join(entries)}." for title, entries in lists.items())])

    def hint_for_redrawing(self, prompt: str) -> str | None:
        """The model then sees only the text, and would choose the object or the setting that it leaves out."""
        if unknown := self.hint(prompt, needs_object=False, draws=True):
            return unknown
        words = _words(prompt).keys()
        if words.isdisjoint(self.objects) or words.isdisjoint(self.settings):
            return "With strength or a mask, describe the whole result: name both its object and its setting."
        return None
