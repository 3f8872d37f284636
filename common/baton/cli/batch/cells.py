"""What a table's column names and cells mean as request options."""

import json
import re
import unicodedata
from contextlib import suppress
from decimal import Decimal
from typing import Any, get_args

from baton.config.options import OPTIONS
from baton.errors import invalid

KEYS = ["prompt", *(name for name, option in OPTIONS.items() if option.in_file), "id"]
# The names that the flags and the HTTP API have for the same options.
_SYNONYMS = {"image": "images", "adapter": "adapters"}
_SYNONYMS |= {option.http: name for name, option in OPTIONS.items() if isinstance(option.http, str)}
_NUMBER = re.compile(r"[+-]?([0-9]{1,30}|[0-9]{0,30}[.,][0-9]{1,30})([eE][+-]?[0-9]{1,2})?")
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_FORMULA_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC|ERROR)!)")
_ROUNDED_FROM = 10**11  # a spreadsheet shows and saves a larger number as 1.23457E+11


def key_of(column: str) -> str | None:
    """Returns the key that a column's name stands for, such as `negative_prompt` for "Negative Prompt"."""
    name = re.sub(r"[\s-]+", "_", column.lower())
    name = _SYNONYMS.get(name, name)
    return name if name in KEYS else None


def parse_cell(key: str, text: str) -> Any:
    """Returns the value that a line of JSON would have for this key."""
    if _FORMULA_ERROR.fullmatch(text):
        raise invalid(key, f"is {text}, the error of a spreadsheet's formula")
    kind = OPTIONS[key].scalar if key in OPTIONS else str
    if kind is str:
        return text
    if kind is int:
        return _integer(key, text)
    if kind is float:
        return plain_number(_decimal(key, text))
    if kind is bool:
        return {"true": True, "false": False, "1": True, "0": False}.get(text.lower(), text)
    if get_args(kind):  # one of a few words
        return text.lower()
    if text.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):  # a stop string or a path may start so too
            return json.loads(text, parse_float=plain_number)
    return text


def plain_number(text: str | Decimal) -> float:
    """Parses a float, and makes a whole one an int.

    pandas writes 7.0 for 7 in a column that has gaps. Past 2**53 the digits may be wrong, so it stays a float.
    """
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _decimal(key: str, text: str) -> Decimal:
    """Takes a comma as a decimal point. No option with fractions goes up to a thousand."""
    digits = unicodedata.normalize("NFKC", text)
    if not _NUMBER.fullmatch(digits):
        raise invalid(key, f"must be a number, with no unit or thousands separator, got {text[:40]!r}")
    return Decimal(digits.replace(",", "."))


def _integer(key: str, text: str) -> int:
    number = _decimal(key, text)
    if _MAY_BE_THOUSANDS.fullmatch(text) or number != int(number):
        raise invalid(key, f"must be a whole number, with no thousands separator, got {text!r}")
    if "e" in text.lower() and abs(number) >= _ROUNDED_FROM:
        raise invalid(key, f"is {text}, which a spreadsheet may have rounded; format the column as text")
    return int(number)
