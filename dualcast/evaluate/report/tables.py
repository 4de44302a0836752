"""The scores as tables and sentences, shared by the terminal and the HTML report."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dualcast.display import terminal_table
from dualcast.evaluate.inference import CONFIDENCE
from dualcast.evaluate.models import IN_SAMPLE, UNDATED, UNSEEN_SERIES
from dualcast.evaluate.scores import BANDS, FAST

Scores = Mapping[str, Any]

WARNINGS = {
    IN_SAMPLE: "was trained or tuned on these dates, so its scores say nothing about the future",
    UNSEEN_SERIES: "never saw a series of these names, but learned from others over these dates",
    UNDATED: "may have been trained on these prices, which have no dates to check",
}


@dataclass(frozen=True)
class Cell:
    text: str = "-"
    verdict: str = ""


@dataclass(frozen=True)
class ScoreTable:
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


def losses(scores: Scores, horizon: str) -> ScoreTable:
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
    return ScoreTable(f"Horizon {horizon} ({spans:.1f} separate spans)", header, rows)


def rivals(scores: Scores) -> ScoreTable:
    rows = []
    for horizon, result in scores["horizons"].items():
        cards = result["models"]
        for name, card in cards.items():
            row = [Cell(name), Cell(horizon)]
            for score, rival in card["against_best_other"].items():
                row += [Cell(rival["model"]), loss_comparison(cards, name, "against_best_other", score)]
            rows.append(row)
    header = ["Model", "Horizon", "Best other MAPE", "against it", "Best other pinball", "against it"]
    return ScoreTable("Against the best other model", header, rows)


def bands(scores: Scores, horizon: str) -> ScoreTable:
    rows = [
        [Cell(name), *(number(share, ".1f") for share in card["coverage"].values())]
        for name, card in scores["horizons"][horizon]["models"].items()
    ]
    return ScoreTable(f"Coverage at horizon {horizon}", ["Band", *(f"{band}%" for band in BANDS)], rows)


def calls(scores: Scores) -> ScoreTable:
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
    return ScoreTable("Direction and ranking", header, rows)


def trading(scores: Scores) -> ScoreTable:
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
    return ScoreTable("Portfolios", header, rows)


def speed(scores: Scores) -> ScoreTable:
    rows = [
        [
            Cell(name),
            number(about["context"], "d"),
            number(about["ms_per_forecast"], ".2f"),
            Cell(about["label"] or "-"),
        ]
        for name, about in scores["models"].items()
    ]
    return ScoreTable("Models", ["Model", "Prices read", "ms per forecast", "Label"], rows)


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


def stages(name: str, study: Scores) -> ScoreTable:
    """The paper's Fast, SFT and Slow table."""
    rows = []
    for horizon, result in study["horizons"].items():
        fast = result["variants"][FAST]
        for variant, card in result["variants"].items():
            if variant in result["slow_against"]:
                continue
            row = [Cell(variant), Cell(horizon)]
            for score in ("mape", "pinball", "raw_mape"):
                against = result["against_fast"].get(variant)
                row += [
                    number(card[score], "#.4g"),
                    relative(against[score], fast[score]) if against else Cell(),
                ]
            rows.append(
                [*row[:6], number(card["coverage"] / 100, ".1%"), *(row[6:] if against else [Cell()] * 2)]
            )
    header = [
        "Path",
        "Horizon",
        "MAPE",
        "against fast",
        "Pinball",
        "against fast",
        "80% band",
        "Raw MAPE",
        "against fast",
    ]
    return ScoreTable(f"Fast, SFT and slow: {name}", header, rows)


def ablation(name: str, study: Scores) -> ScoreTable:
    """The paper's news ablation, with two more controls."""
    rows = [
        [
            Cell(control),
            Cell(horizon),
            *(
                relative(against[score], result["variants"][control][score])
                for score in ("pinball", "raw_mape")
            ),
            number(result["variants"]["slow"]["raw_direction"] / 100, ".1%"),
            comparison(against["raw_direction"], ".1f"),
        ]
        for horizon, result in study["horizons"].items()
        for control, against in result["slow_against"].items()
    ]
    header = ["Control", "Horizon", "Pinball", "Raw MAPE", "Raw direction", "against the control"]
    return ScoreTable(f"Real news against each control: {name}", header, rows)


def weights_text(study: Scores) -> str:
    fitted = "; ".join(
        f"{stage.upper()} drift {blend['drift_weight']:.3g}, volatility {blend['volatility_weight']:.3g}"
        for stage, blend in study["weights"].items()
    )
    return (
        f"{study['windows_revised']:,} scored windows were revised. Weights fitted on validation: {fitted}. "
        "Raw is the one path that the slow path writes, before those weights."
    )


def summary(scores: Scores) -> str:
    parts: list[ScoreTable | str] = [losses(scores, horizon) for horizon in scores["horizons"]]
    for name, study in scores["news"].items():
        parts += [
            stages(name, study),
            ablation(name, study),
            weights_text(study),
        ]
    parts += [table for make in (calls, trading, speed) if (table := make(scores)).rows]
    notes = [
        sample_text(scores["protocol"]),
        trading_text(scores["protocol"]),
        f"MAPE and pinball loss are in percent of the price. ± gives a {CONFIDENCE:.0%} interval.",
    ]
    return "\n\n".join([*warnings(scores), *map(str, parts), "\n".join(notes)])
