"""The published accuracy tables, from backtests that have been run.

    python bench/accuracy.py runs/us_daily "us_5min=runs/b" [--model NAME] [--save]
    python bench/accuracy.py bench/results/accuracy/*.json

Each argument is a backtest's folder, named for its set unless a name comes before `=`, or a file from
`--save`. The tables are Markdown. Saved files hold only their figures, and no price.
"""

import argparse
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results" / "accuracy"
HORIZONS = ("1", "5", "16", "64")
REFERENCE = "garch-t"
LOSSES = ("pinball", "tails")
_SIMPLE = ("no-change", "drift", "ewma")
_PROTOCOL = (
    "first_origin",
    "last_origin",
    "last_target",
    "windows_scored",
    "dates",
    "series",
    "events_within",
)

Figures = dict[str, Any]
Sets = Mapping[str, Figures]


def figures(scores: Figures, subject: str | None = None) -> Figures:
    """What the tables need of a scores.json. Differences are in percent of the rival's loss."""
    names = list(scores["models"])
    subject = subject or names[0]
    cards = {h: scores["horizons"][h]["models"] for h in HORIZONS if h in scores["horizons"]}
    if subject not in names or REFERENCE not in names or "conditions" not in scores or not cards:
        raise SystemExit(f"a backtest needs {subject} and {REFERENCE}, at some of the horizons {HORIZONS}")

    def by_horizon(figure: Callable[..., Any], *arguments: str) -> Figures:
        return {horizon: figure(own, *arguments) for horizon, own in cards.items()}

    def relative(own: Figures, name: str, rival: str, score: str) -> float | None:
        ours, theirs = own[name][score], own[rival][score]
        return None if ours is None or not theirs else 100 * (ours / theirs - 1)

    def interval(own: Figures, rival: str, score: str) -> list[Any] | None:
        result = own[subject]["against"].get(rival, {}).get(score)
        if result is None or not own[rival][score]:
            return None
        margin = None if result["high"] is None else result["high"] - result["difference"]
        return [
            relative(own, subject, rival, score),
            margin and 100 * margin / own[rival][score],
            result["verdict"],
        ]

    shortest = next(iter(cards))
    models = {
        name: {
            "prices_read": scores["models"][name]["context"],
            **{score: by_horizon(relative, name, REFERENCE, score) for score in LOSSES},
            "mape": by_horizon(relative, name, "no-change", "mape"),
            "coverage": {horizon: own[name]["coverage"]["80"] for horizon, own in cards.items()},
            "breaches": {
                level: [test["rate"], test["verdict"]]
                for level, test in cards[shortest][name]["at_step"]["breaches"].items()
                if level in ("0.01", "0.99")
            },
        }
        for name in names
    }
    conditions = [
        {
            "name": row["name"],
            "group": row["group"],
            "prices": row["prices"],
            "models": {
                name: [own["80"], own["high"] and own["high"] - own["80"]]
                for name, own in row["models"].items()
            },
        }
        for scope, rows in scores["conditions"].items()
        for row in rows
        if scope == "next_bar" or row["name"].endswith("last half hour")
    ]
    return {
        "subject": subject,
        "fingerprint": scores["models"][subject]["fingerprint"],
        "label": scores["models"][subject]["label"],
        "protocol": {key: scores["protocol"][key] for key in _PROTOCOL},
        "breach_step": shortest,
        "models": models,
        "against": {
            rival: {score: by_horizon(interval, rival, score) for score in LOSSES}
            for rival in names
            if rival != subject
        },
        "conditions": conditions,
    }


def _row(values: Figures, form: str) -> str:
    if all(value is None for value in values.values()):
        return "-"
    return " / ".join("-" if values.get(h) is None else format(values[h], form) for h in HORIZONS)


def _interval(result: list[Any] | None) -> str:
    if result is None:
        return "-"
    difference, margin, verdict = result
    text = f"{difference:+z.1f}" + ("" if margin is None else f" ±{margin:.1f}")
    return f"**{text}**" if verdict in ("better", "worse") else text


def _breach(test: list[Any] | None) -> str:
    return (
        "-"
        if test is None
        else f"**{test[0]:.2f}**"
        if test[1] in ("too many", "too few")
        else f"{test[0]:.2f}"
    )


def _table(title: str, header: list[str], rows: list[list[Any]]) -> str:
    """Without padding, and with each set named once."""
    named = [[row[0] if not at or row[0] != rows[at - 1][0] else "", *row[1:]] for at, row in enumerate(rows)]
    lines = (header, ["---"] * len(header), *named)
    return "\n".join(
        [title, "", *("| " + " | ".join(str(c).replace("|", "\\|") for c in line) + " |" for line in lines)]
    )


def tables(sets: Sets) -> Iterator[str]:
    at = f"at horizons {' / '.join(HORIZONS)}"
    models = [(name, model, own) for name, one in sets.items() for model, own in one["models"].items()]
    yield _table(
        "The windows.",
        ["Set", "Origins", "Windows", "Dates", "Series", "Label"],
        [
            [
                name,
                "{first_origin} to {last_origin}".format(**p),
                f"{p['windows_scored']:,}",
                p["dates"],
                p["series"],
                one["label"] or "-",
            ]
            for name, one in sets.items()
            for p in [one["protocol"]]
        ],
    )
    yield _table(
        f"Loss against GARCH-t's in percent, {at}. Negative is better.",
        ["Set", "Model", "Prices read", "Pinball", "Tails"],
        [
            [name, model, f"{own['prices_read']:,}", *(_row(own[score], "+z.1f") for score in LOSSES)]
            for name, model, own in models
            if model != REFERENCE
        ],
    )
    for score in LOSSES:
        yield _table(
            f"{next(iter(sets.values()))['subject']} against each model: {score}, in percent of the "
            "rival's loss, with 95% intervals. Bold ones exclude zero.",
            ["Set", "Rival", *HORIZONS],
            [
                [name, rival, *(_interval(own[score].get(h)) for h in HORIZONS)]
                for name, one in sets.items()
                for rival, own in one["against"].items()
                if rival not in _SIMPLE and any(own[score].values())
            ],
        )
    yield _table(
        f"Coverage of the 80% band and MAPE against no change {at}, and the next bar's breaches, in percent. "
        "Kupiec's test rejects the bold rates.",
        ["Set", "Model", "Coverage", "Below 1%", "Above 99%", "MAPE"],
        [
            [
                *(name, model, _row(own["coverage"], ".0f")),
                *(
                    _breach(own["breaches"].get(level) if sets[name]["breach_step"] == "1" else None)
                    for level in ("0.01", "0.99")
                ),
                _row(own["mape"], "+z.1f"),
            ]
            for name, model, own in models
            if model not in _SIMPLE
        ],
    )
    for name, one in sets.items():
        shown = [model for model in one["models"] if model not in _SIMPLE]
        rows = [
            [
                row["name"],
                f"{row['prices']:,}",
                *(
                    f"{share:.0f}" + (f" ±{margin:.0f}" if margin else "")
                    for share, margin in map(row["models"].get, shown)
                ),
            ]
            for row in one["conditions"]
        ]
        if rows:
            yield _table(
                f"{name}: coverage of the next bar's 80% band, in percent.", ["When", "Prices", *shown], rows
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", metavar="[SET=]FOLDER")
    parser.add_argument(
        "--model", help="the one that is compared with the others (default: each run's first)"
    )
    parser.add_argument("--save", nargs="?", type=Path, const=RESULTS, metavar="DIR", help="keep the figures")
    args = parser.parse_args()
    sets = {}
    for run in args.runs:
        name, _, place = run.rpartition("=")
        path = Path(place)
        if path.is_dir():
            found = figures(json.loads((path / "scores.json").read_text(encoding="utf-8")), args.model)
        else:
            found = json.loads(path.read_text(encoding="utf-8"))
        # Rounded as they are saved, so that saved figures give the same tables.
        sets[name or path.resolve().stem] = json.loads(
            json.dumps(found), parse_float=lambda text: round(float(text), 3)
        )
    if args.save:
        args.save.mkdir(parents=True, exist_ok=True)
        for name, found in sets.items():
            (args.save / f"{name}.json").write_text(json.dumps(found) + "\n", encoding="utf-8")
    print(*tables(sets), sep="\n\n")


if __name__ == "__main__":
    main()
