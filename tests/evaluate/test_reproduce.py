"""`dualcast reproduce`, on the tiny model."""

import json

import numpy as np
import pandas as pd
import pytest

from dualcast import DualCast, backtest
from dualcast.cli import main
from dualcast.errors import InputError
from dualcast.evaluate.baselines import NoChange
from dualcast.evaluate.report.paper import FAST, NO_NEWS, SFT, SHUFFLED, SLOW, UNTRAINED, findings
from dualcast.evaluate.reproduce import _as_in_the_paper, _modes


class Recorder(NoChange):
    name, context, seen = "recorder", 400, set()

    def predict(self, histories, horizon, quantiles):
        self.seen.update(len(history.close) for history in histories)
        return super().predict(histories, horizon, quantiles)


@pytest.fixture(scope="module")
def reproduced(tmp_path_factory, slow_checkpoint, walks, headlines):
    """Two sets of series that the model never saw, one with news."""
    folder, renamed = tmp_path_factory.mktemp("reproduce"), {"walk03": "A", "walk08": "<b>B"}
    for name in ("told", "plain"):
        (folder / name).mkdir()
        prices = walks[walks["item_id"].isin(renamed)].replace({"item_id": renamed})
        prices.to_csv(folder / name / "prices.csv", index=False)
    news = headlines[headlines["item_id"].isin(renamed)].replace({"item_id": renamed})
    news.to_csv(folder / "told" / "news.csv", index=False)
    Recorder.seen.clear()
    words = ["reproduce", "--model", slow_checkpoint, "--data", folder / "told", folder / "plain"]
    words += ["--output", folder / "out", "--windows", 3, "--peers", f"{__name__}:Recorder,name=peer"]
    assert main(list(map(str, words))) == 0
    return folder, json.loads((folder / "out" / "results.json").read_text()), set(Recorder.seen)


def test_each_mode_is_the_models_own_raw_greedy_forecast(reproduced, slow_checkpoint):
    folder, results, _ = reproduced
    table = pd.read_parquet(folder / "out" / "1-told" / "forecasts.parquet")
    item_id, origin = table[["item_id", "origin"]].iloc[-1]
    own = table[(table["item_id"] == item_id) & (table["origin"] == origin)].set_index("model")["predictions"]
    model, given = DualCast.from_pretrained(slow_checkpoint), {"origin": origin, "decode": "greedy"}
    prices, news = folder / "told" / "prices.csv", folder / "told" / "news.csv"
    revision = model.forecast(prices, 64, news=news, mode="slow", **given).revisions[item_id]
    np.testing.assert_allclose(own[FAST], revision.fast, rtol=1e-6)
    np.testing.assert_allclose(own[SLOW], revision.raw, rtol=1e-6)
    silent = model.forecast(prices, 64, mode="slow", **given).revisions[item_id]
    np.testing.assert_allclose(own[NO_NEWS], silent.raw, rtol=1e-6)

    errors = (table["predictions"] / table["actual"] - 1).abs()[table["scored"] & (table["step"] <= 32)]
    cards = results["sets"]["told"]["horizons"]["32"]
    assert {FAST, UNTRAINED, SFT, SLOW, SHUFFLED, "peer", "prompted", "no-change"} <= set(cards)
    for name, mape in (100 * errors.groupby(table["model"]).mean()).items():
        assert cards[name]["mape"] == pytest.approx(mape)
    assert cards[SLOW]["against"][FAST]["mape"]["difference"] == pytest.approx(
        cards[SLOW]["mape"] - cards[FAST]["mape"]
    )


def test_the_untrained_adapter_owes_nothing_to_training(slow_checkpoint, walks):
    def medians(change):
        model = DualCast.from_pretrained(slow_checkpoint)
        for weights in model.checkpoint.adapters["sft"].adapter.up.values():
            weights.add_(change)
        histories, modes = (
            model.forecast(walks, 1).histories,
            _modes(_as_in_the_paper(model, model.checkpoint.adapters), 0)[0],
        )
        return {own.name: own.predict(histories, 64, [0.5]) for own in modes[1:3]}

    before, after = medians(0), medians(0.3)
    np.testing.assert_allclose(before[UNTRAINED], after[UNTRAINED])
    assert not np.allclose(before[SFT], after[SFT])


def test_the_report_has_every_part_and_shows_users_text_as_text(reproduced):
    folder, results, seen = reproduced
    page = (folder / "out" / "report.html").read_text()
    assert all(
        part in page for part in ("Table 3", "Table 4", "Table 5", "Table 6", "Figure 2", "Section 4.5")
    )
    assert "&lt;b&gt;B" in page and "<b>B" not in page
    assert seen == {97}
    assert results["sets"]["plain"]["label"] == "unseen series, overlapping dates"
    assert NO_NEWS not in results["sets"]["plain"]["horizons"]["16"]
    claims = {row[0].text: row[2].text for row in findings(results).rows}
    wins = [c[SLOW]["mape"] < c[NO_NEWS]["mape"] for c in results["sets"]["told"]["horizons"].values()]
    assert claims["News beats no news"] == f"{sum(wins)} of 3"
    assert claims["Slow is no worse than Fast"].endswith("of 6")


def test_a_model_that_does_not_write_and_dates_that_it_saw_are_refused(
    tiny_checkpoint, slow_checkpoint, walks, tmp_path, capsys
):
    walks.to_csv(tmp_path / "prices.csv", index=False)
    words = [
        "reproduce",
        "--data",
        str(tmp_path / "prices.csv"),
        "--output",
        str(tmp_path / "out"),
        "--peers",
    ]
    for model, cause in (
        (tiny_checkpoint, "no slow path that writes"),
        (slow_checkpoint, "--allow-in-sample"),
    ):
        assert main([*words, "--model", str(model)]) == 1
        assert cause in capsys.readouterr().err


def test_a_backtest_sets_any_models_context(walks):
    Recorder.seen.clear()
    result = backtest(
        walks, [f"{__name__}:Recorder,context=40", "garch-t,context=97"], horizons=[1], windows=4
    )
    assert Recorder.seen == {40}
    assert (
        result.scores["models"]["garch-t"] | {"context": 97, "baseline": True}
        == result.scores["models"]["garch-t"]
    )
    for context in ("401", "3", "many"):
        with pytest.raises(InputError, match="context= of 17 to 400"):
            backtest(walks, f"{__name__}:Recorder,context={context}")
