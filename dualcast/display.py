"""Showing a user's text on terminals and charts, where it must stay text."""

import unicodedata
from collections.abc import Sequence
from functools import cache

_CJK_FONTS = (
    *("Noto Sans CJK SC", "Noto Sans CJK JP", "Source Han Sans SC", "PingFang SC", "Hiragino Sans GB"),
    *("Microsoft YaHei", "SimHei", "WenQuanYi Micro Hei", "WenQuanYi Zen Hei", "Arial Unicode MS"),
)


def terminal_text(text: object, width: int = 60) -> str:
    """One line of at most `width` characters, with control characters spelled out."""
    shown = "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cf", "Cs", "Zl", "Zp") else char
        for char in str(text)[: width + 1]
    )
    return shown if len(shown) <= width else shown[: width - 3] + "..."


def terminal_table(rows: Sequence[Sequence[object]]) -> list[str]:
    """Lines with the first column flush left and the others flush right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padding = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join([row[0] + padding[0], *map(str.__add__, padding[1:], row[1:])]))
    return lines


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


@cache
def chart_fonts() -> list[str]:
    """Font families for a user's text: matplotlib's own, then any installed for Chinese and Japanese."""
    from matplotlib import font_manager

    installed = set(font_manager.get_font_names())
    return ["DejaVu Sans", *(name for name in _CJK_FONTS if name in installed)]


def chart_text(text: object, width: int = 40, *, fit: bool = False) -> str:
    """A label to draw in `chart_fonts()`. `$` starts no formula, and what no font has is spelled out.

    With `fit`, it is cut to `width` columns after that.
    """
    from matplotlib import font_manager

    fonts = [font_manager.get_font(font_manager.findfont(name)) for name in chart_fonts()]
    drawable = (
        char if any(font.get_char_index(ord(char)) for font in fonts) else ascii(char)[1:-1]
        for char in terminal_text(text, width)
    )
    label = "".join(drawable)
    while fit and _width(label) > width:
        label = label[:-4] + "..."
    return label.replace("$", r"\$")
