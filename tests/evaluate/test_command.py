import json
import sys
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from wcwidth import wcswidth

from bench import accuracy
from dualcast.cli import main
from dualcast.evaluate import backtest
from dualcast.evaluate.panel import TAILS
from tests.evaluate.markets import Spy, walks

OWN_MODEL = """
import numpy as np

class Up:
    name, context = "up", 1

    def predict(self, histories, horizon, quantiles):
        return np.array([np.full((horizon, len(quantiles)), 1.01 * h.close[-1]) for h in histories])
"""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    walks().to_csv("prices.csv", index=False)
    return tmp_path


def test_a_users_model_is_scored_and_the_files_agree(folder, capsys):
    (folder / "own_model.py").write_text(OWN_MODEL)
    words = "backtest prices.csv --output out --model own_model:Up --horizons 8,4 --cost 0 --rebalance 10"
    words += " --quantiles 0.05"
    assert main(words.split()) == 0

    scores = json.loads((folder / "out/scores.json").read_text())
    table = pd.read_parquet(folder / "out/forecasts.parquet")
    assert len(table) == 4 * 8 * scores["protocol"]["windows"]
    assert (scores["protocol"]["rebalance_bars"], scores["protocol"]["cost_bps"]) == (10, 0)
    closes = walks().set_index(["item_id", "timestamp"])["close"]
    for stamp, price in [("timestamp", "actual"), ("origin", "last_close")]:
        np.testing.assert_allclose(closes[pd.MultiIndex.from_frame(table[["item_id", stamp]])], table[price])
    rows = table.query("model == 'up' and step <= 4")
    mape = 100 * (rows["predictions"] / rows["actual"] - 1).abs().mean()
    assert scores["horizons"]["4"]["models"]["up"]["mape"] == pytest.approx(mape)
    rows = table.query("model == 'ewma' and step <= 4")
    errors = 1 - rows[list(map(str, TAILS))].to_numpy() / rows[["actual"]].to_numpy()
    losses, last = 200 * np.maximum(errors * TAILS, errors * TAILS - errors), rows["step"] == 4
    card = scores["horizons"]["4"]["models"]["ewma"]
    assert (card["tails"], card["at_step"]["tails"]) == pytest.approx((losses.mean(), losses[last].mean()))
    assert card["at_step"]["breaches"]["0.05"]["count"] == (rows["actual"] < rows["0.05"])[last].sum() > 0
    benchmark, always_long, *_ = scores["portfolios"]
    assert always_long["total_return"] == pytest.approx(benchmark["total_return"])
    assert f"{mape:.3f}" in capsys.readouterr().out
    assert f"{mape:.3f}" in Page((folder / "out/report.html").read_text(encoding="utf-8")).text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("prices.csv --output prices.csv --model drift", "cannot write"),
        ("forecasts.parquet --output . --model drift", "one of the input files"),
        ("prices.csv --output out --model garch", "unknown model"),
        ("prices.csv --output out --windows -1", "at least 1"),
    ],
)
def test_errors_are_one_line_and_touch_nothing(folder, capsys, words, message):
    walks().to_parquet("forecasts.parquet")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert main(["backtest", *words.split()]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.fixture(scope="module")
def rivals():
    return backtest(walks(1), [Spy(name="浦发" * 30, factor=1.02), "garch-t"], horizons=[1, 5], windows=40)


def test_the_terminal_opens_with_the_answer_and_fits(rivals):
    lines = str(rivals).splitlines()
    assert max(map(wcswidth, lines)) <= 100
    answer = str(rivals).split("\n\n")[0]
    assert "against the best baseline" in " ".join(answer.split())
    for horizon, result in rivals.scores["horizons"].items():
        own, *others = result["models"].items()
        best, card = min(others, key=lambda other: other[1]["pinball"])
        (line,) = (line for line in answer.splitlines() if line.startswith(f"{horizon} "))
        assert line.split()[1:5:3] == [f"{100 * (own[1]['pinball'] / card['pinball'] - 1):+.2f}", best]


def test_the_published_tables_hold_the_scores(rivals):
    figures = json.loads(json.dumps(accuracy.figures(rivals.scores)))
    cards = [result["models"] for result in rivals.scores["horizons"].values()]
    one, five = (100 * (own["ewma"]["tails"] / own["garch-t"]["tails"] - 1) for own in cards)
    assert f"| {one:+.1f} / {five:+.1f} / - / - |" in "\n".join(accuracy.tables({"walks": figures}))


def test_the_report_is_self_contained_and_names_stay_text():
    ticker, name = '<b>$\\浦发$ & "co"', '<em title="x">{{ 1 }}'
    page = Page(backtest(walks(1, names=[ticker]), Spy(name=name, factor=1.01)).to_html())
    assert ticker in page.text and name in page.text
    assert not {tag for tag, _ in page.tags} & {"b", "em", "script", "link", "a"}
    images = [attributes for tag, attributes in page.tags if tag == "img"]
    assert len(images) == 5 + 1 + 3 + 1  # calibration, histogram, fans, equity
    assert all(image["src"].startswith("data:") and image.keys() == {"src", "alt"} for image in images)
