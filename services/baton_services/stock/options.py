"""Which of a pipeline's other arguments a request may set: numbers, booleans, strings, and lists of them."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_TYPES = {"int": "integer", "float": "number", "bool": "boolean", "str": "string"}
_SEQUENCES = {"list", "List", "tuple", "Tuple", "Sequence"}
_FILLERS = {"None", "NoneType", "Optional", "Union", "typing", "collections", "abc", "class", "torch", "Tensor"}
# Baton decides these, or has a field of its own for them.
_RESERVED = re.compile("_.*|.*callback.*|output_type|return_dict|num_.*_per_prompt|batch_size|generator|seed")
# A pipeline would open a string here as a file or a URL, or needs a tensor whatever its annotation says.
_NO_STRINGS = re.compile("image|mask|video|font|path|file|url|folder|_dir|embeds|latents|device|dtype")


@dataclass(frozen=True)
class Parameter:
    annotation: Any
    default: Any

    @property
    def is_required(self) -> bool:
        return self.default is inspect.Parameter.empty


@dataclass(frozen=True)
class Option:
    types: tuple[str, ...]
    takes_one: bool
    sequence: type | None  # what a list becomes, if it takes one
    parameter: Parameter

    def convert(self, value: Any) -> Any:
        return self.sequence(value) if self.sequence and isinstance(value, list) else value

    @property
    def sample(self) -> Any:
        """A value for a trial."""
        one = {"integer": 0, "number": 0.0, "boolean": False, "string": "a"}[self.types[0]]
        return one if self.takes_one else [one]


def options_of(parameters: Mapping[str, Parameter]) -> dict[str, Option]:
    found = {name: _option(name, own) for name, own in parameters.items() if not _RESERVED.fullmatch(name)}
    return {name: option for name, option in found.items() if option}


def _option(name: str, parameter: Parameter) -> Option | None:
    text = _spelled(parameter)
    words = set(re.findall(r"\w+", text))
    types = tuple(kind for word, kind in _TYPES.items() if word in words)
    if not types or not words <= {*_TYPES, *_SEQUENCES, *_FILLERS} or ("string" in types and _NO_STRINGS.search(name)):
        return None
    outside_lists = re.sub(rf"({'|'.join(_SEQUENCES)})\[[^\]]*\]", "", text)
    takes_one = bool(set(re.findall(r"\w+", outside_lists)) & set(_TYPES))
    sequence = None
    if words & _SEQUENCES and not (takes_one and types == ("string",)):  # there a list would be a batch of prompts
        sequence = tuple if words & {"tuple", "Tuple"} else list
    return Option(types, takes_one, sequence, parameter)


def _spelled(parameter: Parameter) -> str:
    """The annotation as text, or else the default's type. diffusers' annotations are of every style, strings too."""
    if parameter.annotation not in (None, inspect.Parameter.empty, list, tuple):
        return str(parameter.annotation)
    default = parameter.default
    if isinstance(default, list | tuple) and default:
        return f"{type(default).__name__}[{type(default[0]).__name__}]"
    return "float" if type(default) is int else type(default).__name__
