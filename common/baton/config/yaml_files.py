"""Reads a YAML file that a user wrote. Such a file holds secrets, so no error quotes it."""

import os
import re
from pathlib import Path
from typing import TypeVar

import yaml
from pydantic import ValidationError

from baton.config.strict import Strict
from baton.errors import describe_error, unusable

Content = TypeVar("Content", bound=Strict)

_VERBATIM = "defaults"  # it holds prompts, in which a dollar sign is text
_REFERENCE = re.compile(r"\$\$\{|\$\{[^}]*\}?|^\$[A-Z_]+$")
_VARIABLE = re.compile(r"\$\{(?P<name>[A-Za-z_]\w*)(:-(?P<default>.*))?\}|\$(?P<bare>\w+)")

_NO_BREAK_SYNTAX = re.compile("([^#]*[:,{]|[ -]*)\N{NO-BREAK SPACE}")  # where YAML needs a plain space


class _Mistake(Exception):
    def __init__(self, node: yaml.Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


def read_yaml(path: Path, kind: type[Content]) -> Content:
    try:
        return kind.model_validate(_load(path.read_bytes()))
    except ValidationError as error:
        problem = f": {_describe_invalid(error)}"
    except _Mistake as error:
        problem = f", {error}"
    except yaml.MarkedYAMLError as error:
        problem = f" cannot be read as YAML: {_describe_syntax(error)}"
    except (OSError, RecursionError, yaml.YAMLError) as error:
        problem = f" cannot be read as YAML: {' '.join(str(error).split())}"
    except (ValueError, KeyError):  # from converting a value such as 2024-13-45, and they quote it
        problem = " cannot be read as YAML: a value looks like a date or a number and is none; put it in quotes"
    # With no space after its colon, a secret becomes part of a name or of another value.
    raise unusable(str(path) + re.sub(r"(key|token)[:=]\S+", r"\1:…", problem))


def _load(data: bytes) -> object:
    loader = yaml.SafeLoader(data)
    root = loader.get_single_node()
    if root is None:
        return {}
    _prepare(root, True, set())
    return loader.construct_document(root)


def _prepare(node: yaml.Node, expand: bool, seen: set[yaml.Node]) -> None:
    """Refuses a key that is given twice, of which YAML would keep the last, and fills in variables."""
    if node in seen:  # through an alias
        return
    seen.add(node)
    if isinstance(node, yaml.MappingNode):
        _check_keys(node)
        for key, value in node.value:
            _prepare(value, expand and key.value != _VERBATIM, seen)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _prepare(item, expand, seen)
    elif expand:
        node.value = _REFERENCE.sub(lambda found: _value_of(found[0], node), node.value)


def _check_keys(mapping: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode) or key.value == "<<":
            continue
        if key.value in lines:
            raise _Mistake(key, f"{key.value[:64]} is given twice, first on line {lines[key.value]}; keep one")
        lines[key.value] = key.start_mark.line + 1


def _value_of(reference: str, node: yaml.Node) -> str:
    if reference == "$${":
        return "${"
    variable = _VARIABLE.fullmatch(reference)
    if variable is None:
        raise _Mistake(node, "a variable is written ${NAME} or ${NAME:-default}, and the text ${ is written $${")
    name = variable["name"] or variable["bare"]
    value = os.environ.get(name) or variable["default"]
    if value is None:
        raise _Mistake(node, f"the variable {name} is unset or empty; export it, or write the value in the file")
    return value


def _describe_syntax(error: yaml.MarkedYAMLError) -> str:
    """Leaves out the line, which the error's own text quotes, and any word from it."""
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    text = (error.problem_mark and error.problem_mark.buffer) or ""
    for number, content in enumerate(text.splitlines()[:line], 1):  # the parser may notice only on a later line
        if _NO_BREAK_SYNTAX.match(content):
            return f"line {number}: has a no-break space, as from a web page; type a plain one"
    problem = re.sub(r"""(?<!\S)('[^']{3,}'|".{3,}")""", "…", error.problem or "")
    if problem.startswith("found character '\\t'"):
        problem = "has a tab; indent with spaces"
    if problem.endswith("but got '{'"):
        problem += '; between braces or brackets, a variable needs quotes: "${NAME}"'
    return f"line {line}: {problem}"


def _describe_invalid(error: ValidationError) -> str:
    problems = []
    for detail in error.errors():
        is_bare_word = detail["type"] == "extra_forbidden" and detail["input"] is None
        if is_bare_word or detail["type"] == "invalid_key":  # either may be a secret, or a piece of one
            place = ".".join(map(str, detail["loc"][:-1])) or "the top level"
            problems.append(f"{place}: has an unknown key; is a value, a colon or the space after one missing?")
        elif detail["type"] == "model_type" and detail["input"] is None:
            problems.append(describe_error({**detail, "msg": "is empty; indent its keys below it, or write {}"}))
        else:
            problems.append(describe_error(detail))
    return "; ".join(problems)
