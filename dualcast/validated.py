"""Settings as frozen dataclasses that check their values, and explain a wrong one in a line."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import field, fields, is_dataclass
from typing import Annotated, Any, TypeVar, dataclass_transform, get_args

import pydantic
import pydantic.dataclasses

from dualcast.errors import InputError

T = TypeVar("T")

Whole = Annotated[int, pydantic.Field(ge=0, lt=2**63)]
Count = Annotated[Whole, pydantic.Field(ge=1)]
Positive = Annotated[float, pydantic.Field(gt=0)]
NonNegative = Annotated[float, pydantic.Field(ge=0)]
Share = Annotated[float, pydantic.Field(ge=0, le=1)]


def _in_order(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] > ends[1]:
        raise ValueError(f"the lower end must come first, not {list(ends)}")
    return ends


Range = Annotated[tuple[Positive, Positive], pydantic.AfterValidator(_in_order)]

# A validator is built when its class is first used, since a forecast waits for every import.
_RULES = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)


class _OneLineErrors(type):
    def __call__(cls, *values: Any, **named: Any) -> Any:
        with _explained(cls):
            return super().__call__(*values, **named)


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Validated(metaclass=_OneLineErrors):
    """A subclass is a frozen pydantic dataclass. A wrong value raises an InputError that names its key."""

    def __init_subclass__(cls) -> None:
        pydantic.dataclasses.dataclass(cls, frozen=True, config=_RULES)


def parse(kind: type[T], table: Any) -> T:
    """Settings from JSON or TOML data, in which "8" is no number and 1 is not true."""
    with _explained(kind):
        # Strict mode takes a table for a dataclass, and a list for a tuple, only from JSON.
        return pydantic.TypeAdapter(kind).validate_json(json.dumps(table, default=str), strict=True)


@contextmanager
def _explained(kind: Any) -> Iterator[None]:
    try:
        yield
    except pydantic.ValidationError as failure:
        # A misspelt key also shows as a missing one, and the spelling is the cause.
        error = min(failure.errors(), key=lambda own: own["type"] != "unexpected_keyword_argument")
        place = list(error["loc"])
        if place and isinstance(place[0], int) and place[0] < len(fields(kind)):
            place[0] = fields(kind)[place[0]].name
        key = ".".join(part for part in place if isinstance(part, str))
        if error["type"] == "unexpected_keyword_argument":
            line = f"unknown key {key} (known: {', '.join(_keys(kind, place[:-1]))})"
        elif error["type"] == "value_error":
            line = f"{key}: {error['ctx']['error']}".removeprefix(": ")
        elif error["type"] == "missing":
            line = f"{key} has too few values" if isinstance(place[-1], int) else f"{key} is missing"
        else:
            rule = error["msg"].partition(" should ")[2] or f"be valid ({error['msg']})"
            line = f"{key or 'the settings'} must {rule.partition(' after ')[0]}, not {error['input']!r:.80}"
        raise InputError(line) from None


def _keys(kind: Any, place: list[int | str]) -> list[str]:
    """The keys of the table at `place`."""
    hints = {own.name: own.type for own in fields(kind)}
    if not place:
        return list(hints)
    hint = hints[str(place[0])]
    return _keys(next(filter(is_dataclass, (hint, *get_args(hint)))), place[1:])
