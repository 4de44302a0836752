"""The names of months, and exchanges' currencies. Babel has them too, but it takes 33 MB."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any


@cache
def locale_table(name: str) -> dict[str, Any]:
    """A table of locales.toml."""
    return tomllib.loads(Path(__file__).with_name("locales.toml").read_text("utf-8"))[name]
