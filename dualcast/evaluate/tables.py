"""The scores as tables and sentences, shared by the terminal and the HTML report."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dualcast.display import terminal_table
from dualcast.evaluate import provenance
from dualcast.evaluate.scorecard import BANDS

Scores = Mapping[str, Any]

WARNINGS = {
    provenance.IN_SAMPLE: "was trained or tuned on these dates, so its scores say nothing about the future",
    provenance.UNSEEN_SERIES: "never saw a series of these names, but learned from others over these dates",
    provenance.UNDATED: "may have been trained on these prices, which have no dates to check",
}


@dataclass(frozen=True)
class Cell:
    text: str = "-"
    verdict: str = ""


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[Cell]]

    def __str__(self) -> str:
        lines = [self.header, *([f"{c.text} {c.verdict}".strip() for c in row] for row in self.rows)]
        return "\n".join([self.title, *terminal_table(lines, left=range(len(self.header)))])


def number(value: float | None, form: str) -> Cell:
    return Cell() if value is None else Cell(format(value, form))


def comparison(result: Scores | None, form: str, scale: float = 1.0, unit: str = "") -> Cell:
    """A difference, the half-width of its interval and the verdict."""
    if result is None:
        return Cell()
    text = format(scale * result["difference"], f"+z{form}")
    if result["high"] is not None:
        text += f" ±{scale * (result['high'] - result['difference']):{form}}"
    return Cell(text + unit, str(result["verdict"]))


def loss_comparison(cards: Scores, name: str, against: str, score: str) -> Cell:
    result = cards[name][against][score]
    return Cell() if result is None else relative(result, cards[result["model"]][score])


def relative(result: Scores, rival: float) -> Cell:
    """A comparison as a percentage of the rival's score."""
    if result["difference"] == 0 and not result["high"]:
        return Cell("identical")
    return comparison(result, ".2f", 100 / rival, "%") if rival else comparison(result, ".3f")


def losses(scores: Scores, horizon: str) -> Table:
    cards, spans = scores["horizons"][horizon]["models"], scores["horizons"][horizon]["spans"]
    rows = [
        [
            Cell(name),
            number(card["mape"], "#.4g"),
            loss_comparison(cards, name, "against_no_change", "mape"),
            number(card["pinball"], "#.4g"),
            loss_comparison(cards, name, "against_no_change", "pinball"),
            number(card["coverage"]["80"] / 100, ".1%"),
        ]
        for name, card in cards.items()
    ]
    header = ["Model", "MAPE", "against no change", "Pinball", "against no change", "80% band"]
    return Table(f"Horizon {horizon} ({spans:.1f} separate spans)", header, rows)


def rivals(scores: Scores) -> Table:
    rows = []
    for horizon, result in scores["horizons"].items():
        cards = result["models"]
        for name, card in cards.items():
            row = [Cell(name), Cell(horizon)]
            for score, rival in card["against_best_other"].items():
                row += [Cell(rival["model"]), loss_comparison(cards, name, "against_best_other", score)]
            rows.append(row)
    header = ["Model", "Horizon", "Best other MAPE", "against it", "Best other pinball", "against it"]
    return Table("Against the best other model", header, rows)


def bands(scores: Scores, horizon: str) -> Table:
    rows = [
        [Cell(name), *(number(share, ".1f") for share in card["coverage"].values())]
        for name, card in scores["horizons"][horizon]["models"].items()
    ]
    return Table(f"Coverage at horizon {horizon}", ["Band", *(f"{band}%" for band in BANDS)], rows)


def calls(scores: Scores) -> Table:
    rows = [
        [
            Cell(name),
            Cell(horizon),
            number(direction["accuracy"] / 100, ".1%"),
            number(direction["base_rate"] / 100, ".1%"),
            comparison(direction, ".1f"),
            comparison(card["rank_ic"], ".3f"),
        ]
        for name in scores["models"]
        for horizon, result in scores["horizons"].items()
        if (direction := (card := result["models"][name])["direction"]) is not None
    ]
    header = ["Model", "Horizon", "Right", "Base rate", "against the base rate", "Rank IC against 0"]
    return Table("Direction and ranking", header, rows)


def trading(scores: Scores) -> Table:
    rows = [
        [
            Cell(row["strategy"] if row["model"] is None else f"{row['model']} {row['strategy']}"),
            number(row["total_return"] / 100, "+z.1%"),
            Cell(comparison(row["sharpe"], ".2f").text),
            comparison(row["sharpe_against_equal_weight"], ".2f"),
            number(row["max_drawdown"] / 100, ".1%"),
            number(row["turnover"], ".1f"),
        ]
        for row in scores["portfolios"]
    ]
    header = ["Portfolio", "Return", "Sharpe", "against equal weight", "Drawdown", "Turnover"]
    return Table("Portfolios", header, rows)


def speed(scores: Scores) -> Table:
    rows = [
        [
            Cell(name),
            number(about["context"], "d"),
            number(about["ms_per_forecast"], ".2f"),
            Cell(about["label"] or "-"),
        ]
        for name, about in scores["models"].items()
    ]
    return Table("Models", ["Model", "Prices read", "ms per forecast", "Label"], rows)


def sample_text(protocol: Scores) -> str:
    text = (
        "{windows:,} of {windows_available:,} windows: {series:,} of {series_available:,} series at "
        "{dates:,} origins from {first_origin} to {last_origin}, {apart}."
    ).format(**protocol, apart=_every(protocol["bars_between_origins"]))
    if bars := protocol["news_within"]:
        text += f" Each has news from the last {bars} bar{'s' * (bars > 1)}."
    if unscored := protocol["windows"] - protocol["windows_scored"]:
        text += f" Of these, {unscored:,} are traded but not scored, because the series ends too soon."
    return text


def trading_text(protocol: Scores) -> str:
    return (
        "Portfolios hold {series_traded:,} series and trade {apart}, at the close after the origin, paying "
        "{cost_bps:g} basis points. Cash earns {risk_free_percent:g}% a year. A strategy that never "
        "trades is not listed."
    ).format(**protocol, apart=_every(protocol["rebalance_bars"]))


def warnings(scores: Scores) -> list[str]:
    return [
        f"{about['label'].upper()}: {name} {WARNINGS[about['label']]}."
        for name, about in scores["models"].items()
        if about["label"] in WARNINGS
    ]


def _every(bars: int) -> str:
    return "every bar" if bars == 1 else f"every {bars:,} bars"
