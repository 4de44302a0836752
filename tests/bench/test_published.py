import json
from pathlib import Path

from bench import accuracy, risk

DOCS = Path(__file__).parents[2] / "docs"


def rows(text):
    """Of its tables, as cells."""
    lines = (line for line in text.splitlines() if line.startswith("|") and "---" not in line)
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def test_the_docs_give_every_saved_comparison_with_a_rival():
    shown = rows((DOCS / "accuracy.md").read_text("utf-8"))
    for path in accuracy.RESULTS.glob("*.json"):
        tables = accuracy.tables({path.stem: json.loads(path.read_text("utf-8"))})
        pinball, tails = (rows(table)[1:] for table in tables if "against each model" in table)
        for table in pinball, tails:
            first = shown.index(table[0])
            assert shown[first : first + len(table)] == table


def test_the_docs_portfolio_scores_are_the_saved_ones():
    shown = rows((DOCS / "risk-accuracy.md").read_text("utf-8").partition("## Measured")[2])
    saved = rows(risk.tables(json.loads(risk.RESULTS.read_text("utf-8"))))
    scores = [row for row in shown if row[-1][0] in "+-"]
    assert scores and all(row in saved for row in scores)
