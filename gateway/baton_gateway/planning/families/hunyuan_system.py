"""HunyuanImage-3's named system prompts, which stand in the checkpoint's `system_prompt.py`."""

import ast
from pathlib import Path

from baton.config.checkpoint import Checkpoint
from baton.errors import unusable
from baton_gateway.planning.tokenizer import Tokenizer

_FILE = "system_prompt.py"
_DYNAMIC = {"direct": "en_vanilla", "recaption": "en_recaption", "think": "en_think_recaption"}  # by mode
_CONSTANTS = {"en_unified": "unified_system_prompt_en"} | {
    name: f"t2i_system_prompt_{name}" for name in _DYNAMIC.values()
}


class SystemPrompts:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, default: str | None) -> None:
        self._default = None if default == "None" else default
        path = checkpoint.file(_FILE) if self._default else checkpoint.find(_FILE)
        texts = _string_constants(path) if path else {}
        self._ids = {
            name: tokenizer.encode(texts[constant].strip(), trusted=True)
            for name, constant in _CONSTANTS.items()
            if constant in texts
        }
        for name in _DYNAMIC.values() if default == "dynamic" else filter(None, [self._default]):
            if name not in self._ids:
                raise unusable(f"{path} has no string constant {_CONSTANTS[name]}")
        self.names = [*self._ids, "dynamic"] if self._ids.keys() >= set(_DYNAMIC.values()) else [*self._ids]

    def ids(self, name: str | None, mode: str) -> list[int]:
        """Returns a system prompt's token ids. With no name, it is the checkpoint's default one."""
        name = name or self._default or ""
        return self._ids.get(_DYNAMIC.get(mode, "") if name == "dynamic" else name, [])


def _string_constants(path: Path) -> dict[str, str]:
    """Reads a Python file's top-level string constants, without running it."""
    try:
        statements = ast.parse(path.read_bytes()).body
    except SyntaxError as error:
        raise unusable(f"{path} cannot be read: {error}") from error
    constants = {}
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(target)], ast.Constant(str(text))):
                constants[target] = text
    return constants
