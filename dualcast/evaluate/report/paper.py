"""The paper's tables as one HTML page and as findings, from what `reproduce` measured."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median
from typing import Any

from dualcast.evaluate.inference import Verdict
from dualcast.evaluate.models import REFERENCE
from dualcast.evaluate.report import tables
from dualcast.evaluate.report.page import GREY, INK, PALETTE, new_axes
from dualcast.evaluate.report.tables import Cell, Scores, ScoreTable, comparison, number
from dualcast.results.pages import filled, image_of

FAST, SFT, SLOW = "Fast", "SFT", "Slow"
UNTRAINED, MEDIAN = "untrained adapter", "Fast, median of paths"
NO_NEWS, SHUFFLED = "Slow, news removed", "Slow, news shuffled"
DRAWN = {FAST: PALETTE[0], UNTRAINED: PALETTE[3], SFT: PALETTE[2], SLOW: PALETTE[1]}
"""The paths of Figure 2, in the paper's colours."""
_SHOWN = {REFERENCE: "last price", "prompted": "prompted backbone"}


def render(results: Scores) -> str:
    sets = results["sets"]
    return filled(
        "dualcast.evaluate.report",
        "paper.jinja",
        results=results,
        tables=tables,
        findings=findings(results),
        main={
            name: _mapes(own, [SLOW, *results["rivals"], REFERENCE], REFERENCE) for name, own in sets.items()
        },
        modes={name: _modes(own) for name, own in sets.items()},
        news={name: _news(own) for name, own in sets.items() if own["protocol"]["news"]},
        cost=_cost(sets),
        figures={name: [(each, _paths(each)) for each in own["examples"][::2]] for name, own in sets.items()},
        colours={"history": GREY, "realised": INK, **DRAWN},
        tokenizer=_tokenizer(results["tokenizer"]),
    )


def findings(results: Scores) -> ScoreTable:
    """In how many settings, each a set and a horizon, a claim holds."""
    settings = [cards for own in results["sets"].values() for cards in own["horizons"].values()]

    def count(holds: Callable[[Scores], bool], among: Sequence[Scores]) -> Cell:
        return Cell(f"{sum(map(holds, among))} of {len(among)}" if among else "-")

    def beats(name: str, rival: str) -> list[Cell]:
        among = [cards[name]["against"][rival]["mape"] for cards in settings if rival in cards]
        return [
            count(lambda own: own["difference"] < 0, among),
            count(lambda own: own["verdict"] == Verdict.BETTER, among),
            count(lambda own: own["verdict"] == Verdict.WORSE, among),
        ]

    def is_lowest(cards: Scores) -> bool:
        return all(cards[SLOW]["mape"] <= cards[name]["mape"] for name in results["rivals"])

    def falls(cards: Scores) -> bool:
        mapes = [cards[name]["mape"] for name in (FAST, SFT, SLOW) if name in cards]
        return mapes == sorted(mapes, reverse=True)

    claims = [
        ("Slow beats the other models", "8 of 12", [count(is_lowest, settings), Cell(), Cell()]),
        ("MAPE falls from Fast to SFT to Slow", "12 of 12", [count(falls, settings), Cell(), Cell()]),
        ("Slow is no worse than Fast", "12 of 12", beats(SLOW, FAST)),
        ("An untrained adapter beats Fast", "-", beats(UNTRAINED, FAST)),
        ("Slow beats an untrained adapter", "-", beats(SLOW, UNTRAINED)),
        ("Slow beats the last price", "-", beats(SLOW, REFERENCE)),
        ("News beats no news", "8 of 9", beats(SLOW, NO_NEWS)),
        ("News beats shuffled news", "-", beats(SLOW, SHUFFLED)),
    ]
    header = ["By MAPE", "The paper", "Here", "Detectably", "Detectably not"]
    rows = [[Cell(claim), Cell(theirs), *ours] for claim, theirs, ours in claims]
    return ScoreTable("The settings (a set and a horizon) in which each claim holds", header, rows)


def _mapes(own: Scores, names: Iterable[str], rival: str) -> ScoreTable:
    horizons, shown = own["horizons"], _SHOWN.get(rival, rival)
    rows = [
        [
            Cell(_SHOWN.get(name, name)),
            *(number(cards[name]["mape"], ".2f") for cards in horizons.values()),
            *(_against(cards, name, rival, "mape") for cards in horizons.values()),
        ]
        for name in names
        if all(name in cards for cards in horizons.values())
    ]
    header = ["", *(f"H = {h}" for h in horizons), *(f"Against {shown}, {h}" for h in horizons)]
    return ScoreTable("MAPE, %", header, rows)


def _modes(own: Scores) -> ScoreTable:
    table, horizons = _mapes(own, [FAST, UNTRAINED, SFT, SLOW, MEDIAN, REFERENCE], FAST), own["horizons"]
    control = [_against(cards, SLOW, UNTRAINED, "mape") for cards in horizons.values()]
    table.rows.append([Cell(f"Slow against the {UNTRAINED}"), *[Cell("")] * len(horizons), *control])
    return table


def _news(own: Scores) -> ScoreTable:
    horizons = own["horizons"]
    rows = [
        [
            Cell(f"{title}: {shown}"),
            *(number(cards[name][score], form) for cards in horizons.values()),
            *(_against(cards, SLOW, name, score, form) for cards in horizons.values()),
        ]
        for score, title, form in (("mape", "MAPE", ".2f"), ("direction", "Direction", ".1f"))
        for name, shown in ((SLOW, "real news"), (NO_NEWS, "removed"), (SHUFFLED, "shuffled"))
    ]
    header = ["%", *(f"H = {h}" for h in horizons), *(f"Real news against it, {h}" for h in horizons)]
    return ScoreTable("News", header, rows)


def _against(cards: Scores, name: str, rival: str, score: str, form: str = ".2f") -> Cell:
    cell = Cell() if name == rival else comparison(cards[name]["against"][rival][score], form)
    return Cell(cell.text, "unclear") if cell.verdict == Verdict.UNDETECTED else cell


def _cost(sets: Scores) -> ScoreTable:
    rows = []
    for name, own in sets.items():
        seconds, tokens = (
            [median(each[kind][mode] for each in own["examples"]) for mode in (FAST, SLOW)]
            for kind in ("seconds", "tokens")
        )
        times = [number(each, ".3g") for each in seconds]
        rows.append(
            [
                Cell(name),
                *times,
                Cell(f"{seconds[1] / seconds[0]:.1f} x"),
                *(number(n, ".0f") for n in tokens),
            ]
        )
    rows.append(
        [*map(Cell, ["The paper: SP500, Qwen3-8B, one H800", "0.37", "5.85", "16 x", "16", "about 183"])]
    )
    return ScoreTable(
        "Cost", ["", "Fast, s", "Slow, s", "Slow over Fast", "Fast, tokens", "Slow, tokens"], rows
    )


def _tokenizer(measured: Scores) -> ScoreTable:
    rows = [
        [Cell(name), number(own["error"], ".4f"), number(own["active"], ".3f")]
        + [number(load, ".1f") for load in own["peak_load"]]
        for name, own in measured["fits"].items()
    ]
    rows.append([*map(Cell, ["The paper: RVQ", "0.0783", "0.839", "7.9", "5.0", "3.4"])])
    rows.append([*map(Cell, ["The paper: AFE-RVQ", "0.0781", "0.854", "3.9", "2.6", "2.1"])])
    header = ["", "Error", "Active share", "Peak load, L0", "L1", "L2"]
    return ScoreTable("The tokenizer", header, rows)


def _paths(example: Mapping[str, Any]) -> str:
    axes, past = new_axes("Bars from the origin", "Change from the origin, %"), example["past"]
    axes.plot(range(1 - len(past), 1), past, color=GREY, linewidth=1.1)
    axes.plot([0, *example["actual"]], color=INK, linewidth=1.1)
    for name, path in example["paths"].items():
        axes.plot([0, *path], ":" if name == UNTRAINED else "-", color=DRAWN[name], linewidth=1.4)
    return image_of(axes)
