"""What the docs show runs: today's pages as they stand, and those of dualcast 0.1.0 from fixed lists."""

import json
import pkgutil
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from dualcast.cli import COMMANDS, build_parser
from dualcast.train.recipe import load_recipe
from dualcast.validated import parse

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
MOE = ROOT / "tests" / "train" / "runs-0.1" / "moe-finished"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text("utf-8"), re.M | re.S)


def parsed(line):
    words = shlex.split(line, comments=True)
    return build_parser(words[0]).parse_args(words)


@pytest.fixture
def files(tmp_path, monkeypatch, slow_checkpoint):
    """The current folder holds the files that the docs name. Tiny models stand in for the large ones."""
    from dualcast.tokenizer import Tokenizer

    monkeypatch.chdir(tmp_path)
    days = pd.bdate_range(end="2024-10-03", periods=240)
    walks = 100 * np.exp(np.random.default_rng(0).normal(0, 0.015, (2, len(days))).cumsum(1))
    prices = pd.concat(
        pd.DataFrame({"symbol": name, "date": days, "close": close})
        for name, close in zip(["AAPL", "XOM"], walks, strict=True)
    )
    prices.to_csv("prices.csv", index=False)
    prices[: len(days)].drop(columns="symbol").to_csv("AAPL.csv", index=False)
    Path("news.csv").write_text("symbol,time,headline\nAAPL,2024-10-02T12:00Z,Acme soars\n")
    shutil.copytree(MOE, "my-moe")
    monkeypatch.setattr(
        "dualcast.model.checkpoint.BUNDLED", shutil.copytree(slow_checkpoint, tmp_path / "dualcast-mini")
    )

    shutil.copytree(slow_checkpoint, tmp_path / "dualcast-mini-paper")

    def small_fit(corpus, config, fit=Tokenizer.fit, **options):
        return fit(corpus[:1000], replace(config, codes=16, steps=5, batch=64), **options)

    monkeypatch.setattr(Tokenizer, "fit", small_fit)


# The examples of serving.md need a server, so tests/serve runs them.
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page != "serving.md"])
def test_a_pages_python_runs(page, files):
    names = {}
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), names)


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_commands_names_and_links_exist(page):
    text = PAGES[page].read_text("utf-8")
    for block in blocks(page, "sh"):
        for name, value in re.findall(r'^(\w+)="(.*)"$', block, re.M):
            block = block.replace(f"${name}", value)
        for line in re.findall(r"(?:^|-m )dualcast (\w[^|>\n]*)", block.replace("\\\n", " "), re.M):
            assert parsed(line).run
    options = " ".join(build_parser(name)._actions[-1].choices[name].format_help() for name in COMMANDS)
    assert set(re.findall(r"^\| `(--[\w-]+)", text, re.M)) <= set(re.findall(r"--[\w-]+", options))
    for name in re.findall(r"`(dualcast(?:\.\w+)+)[`(]", text):
        pkgutil.resolve_name(name)
    for link in re.findall(r"\]\((?!\w+:)([^)#]+)", text):
        assert (PAGES[page].parent / link).exists(), link


# All below is what the docs of 0.1.0 showed. It changes only with an upgrade step in the changelog.

READING = (
    "--calendar XNYS --time-column 1 --price-column Bid --id-column '' --wide --date-order dmy --decimal , "
    "--timezone UTC --stamped start --duplicates last --delimiter ; --encoding gbk --sheet One"
)
NEWS = (
    "--news n.csv --news-text-column 2 --news-time-column 1 --news-id-column 3 --news-timezone UTC "
    "--news-date-order mdy --news-delimiter ; --news-encoding gbk --news-sheet One"
)


@pytest.mark.parametrize(
    "line",
    [
        f"forecast a.csv b/ {READING} {NEWS} --horizon 32 --origin 2024-07-01 --quantiles 0.05,0.5 --seed 1 "
        "--decode greedy --mode slow --output f.json --plot f.png --explain --model m --device cpu "
        "--backbone b",
        *(f"forecast a.csv --precision {name}" for name in ("auto", "full", "int8", "4bit", "8bit")),
        f"backtest a.csv {READING} {NEWS} --output r --model dualcast --model garch-t --horizons 16,32 "
        "--start 2024-07-01 --end 2025-01-01 --windows 9 --min-history 97 --news-within 5 --allow-in-sample "
        "--rebalance 8 --cost 5 --risk-free 0 --seed 0 --device cpu",
        f"train mini {READING} {NEWS} --data a b --output m --from c --train-end 2023-06-30 --resume "
        "--validation-end 2024-06-30 --exclude a b --stage tokenizer fast sft grpo --backbone b --bits 4 "
        "--dry-run",
        "train mini --show-recipe",
        f"inspect a.csv {READING}",
        "info",
        "demo",
    ],
    ids=lambda line: f"{line.split()[0]}-{line.split()[-1]}",
)
def test_the_options_of_0_1_are_taken(line):
    assert parsed(line).run


def test_every_recipe_key_of_0_1_is_taken_and_keeps_its_default():
    for name, table in json.loads(Path(__file__).with_name("recipes-0.1.json").read_text()).items():
        recipe = load_recipe(name)
        assert parse(type(recipe), table) == recipe
    assert all(map(load_recipe, ["mini", "qwen3-8b", "moe-113m"]))


def test_reading_as_in_0_1(files):
    from dualcast import DualcastError, read_news, read_prices
    from dualcast.data import known_news

    shared = {"id_column": "symbol", "date_order": "ymd", "timezone": "UTC", "delimiter": ","}
    shared |= {"encoding": "utf-8", "sheet": None}
    own = {"price_column": "close", "wide": False, "decimal": ".", "stamped": "end", "duplicates": "last"}
    prices = read_prices("prices.csv", time_column="date", **own, **shared)
    assert list(prices) == ["item_id", "timestamp", "close"]
    news = read_news("news.csv", time_column="time", text_column="headline", **shared)
    assert {"item_id", "timestamp", "text", "source", "clock"} <= set(news)
    assert known_news(news, "AAPL", pd.Timestamp("2024-10-03T00:00Z"))["text"].tolist() == ["Acme soars"]
    with pytest.raises(DualcastError):
        read_prices("absent.csv")


def test_forecasting_as_in_0_1(files):
    from dualcast import DualCast, TextMoE, read_news, read_prices

    model = DualCast.from_pretrained("dualcast-mini", device="cpu", precision="full", backbone=None)
    options = {"origin": "2024-10-03", "quantiles": [0.1, 0.5, 0.9], "decode": "sample", "seed": 1}
    options |= {"calendar": "XNYS", "news": read_news("news.csv"), "mode": "auto"}
    forecast = model.forecast(read_prices("prices.csv"), horizon=8, **options)
    assert list(forecast.to_frame()) == ["item_id", "timestamp", "predictions", "0.1", "0.5", "0.9"]
    assert list(forecast.item_ids) == ["AAPL", "XOM"] and "AAPL" in str(forecast) and not forecast.failures
    assert forecast.quantiles.shape == (*forecast.median.shape, len(forecast.levels)) == (2, 8, 3)
    assert forecast.paths.shape[::2] == (2, 8) and forecast.rise.shape == (2,)
    revision = forecast.revisions["AAPL"]
    assert revision.fast.shape == revision.raw.shape == revision.final.shape == (8,)
    assert revision.widening > 0 and revision.moved in (True, False)
    assert isinstance(revision.rationale, str) and len(revision.items) == 1
    forecast.save("forecast.json")
    assert {"fast", "raw", "model_written_rationale", "widening", "news"} <= set(
        re.findall(r'"(\w+)":', Path("forecast.json").read_text())
    )
    assert forecast.plot("chart.png", item_ids=["XOM"]).axes
    for prices in (np.arange(1.0, 40), pd.Series(np.arange(1.0, 40)), pd.read_csv("AAPL.csv"), "AAPL.csv"):
        assert model.forecast(prices, 4, decode="greedy").median.shape == (1, 4)
    model.save_pretrained("copy")
    assert DualCast.from_pretrained("copy").name == DualCast.from_pretrained().name

    moe = TextMoE.from_pretrained("my-moe")
    assert moe.forecast("prices.csv", horizon=32, news="news.csv").median.shape == (2, 32)
    why = moe.explain("prices.csv", horizon=32, news="news.csv")
    assert {"relevance", "summary", "effect", "raw_effect"} <= set(why.items)
    assert {"share", "text_share", "origin_weight"} <= set(why.experts)


def test_backtests_as_in_0_1(files):
    from dualcast import backtest
    from dualcast.evaluate.baselines import NoChange
    from dualcast.forecaster import Provenance

    class Reversal:
        name, context, fingerprint = "reversal", 97, "1"
        provenance = Provenance("2020-01-01", "2021-01-01", "2022-01-01", ("AAPL",))

        def predict(self, histories, horizon, quantiles):
            assert all(
                h.item_id and len(h.close) == len(h.timestamps) and h.news is not None for h in histories
            )
            return NoChange().predict(histories, horizon, quantiles)

    options = {
        "start": "2024-07-01",
        "end": "2024-10-03",
        "horizons": [16, 64],
        "windows": 4,
        "min_history": 97,
    }
    options |= {"news": "news.csv", "news_within": None, "calendar": "XNYS", "allow_in_sample": False}
    options |= {"rebalance": 16, "cost": 5, "risk_free": 0, "seed": 0, "device": "cpu", "output": "results"}
    specs = ["dualcast,mode=fast,decode=greedy,precision=full,adapter=sft,name=own", "my-moe,news=none"]
    result = backtest("prices.csv", [*specs, "garch-t", Reversal()], **options)
    assert {"label", "protocol", "models", "horizons", "portfolios", "news"} <= set(result.scores)
    cards = result.scores["horizons"]["64"]["models"]
    assert {"own", "garch-t", "reversal", "no-change", "drift", "ewma"} <= set(cards)
    card = cards["garch-t"]
    assert {"mape", "pinball", "direction", "rank_ic"} <= set(card) and "80" in card["coverage"]
    for against in (card["against_no_change"]["pinball"], card["against_best_other"]["mape"]):
        assert {"model", "difference", "low", "high", "verdict"} <= set(against)
    columns = "model item_id origin last_close step timestamp actual scored predictions 0.1 0.9"
    assert set(columns.split()) <= set(result.to_frame())
    assert "garch-t" in str(result) and isinstance(result.equity, pd.DataFrame)
    written = {path.name for path in Path("results").iterdir()}
    assert {"report.html", "forecasts.parquet", "scores.json", "resume.sqlite"} <= written


def test_the_tokenizer_and_operators_as_in_0_1(files):
    from dualcast import ops
    from dualcast.errors import BackendError, InputError
    from dualcast.tokenizer import Tokenizer, TokenizerConfig, to_patches

    patches = to_patches(100 * np.exp(np.random.default_rng(0).normal(0, 0.01, 16_001).cumsum()))
    Tokenizer.fit(patches, TokenizerConfig(steps=1000, afe=False, candidates=1), device="cpu").save("own")
    tokenizer = Tokenizer.load("own")
    tokens = tokenizer.encode(patches)
    assert np.array_equal(np.concatenate([*tokenizer.encode_stream(np.split(patches, 2))]), tokens)
    assert tokenizer.decode(tokens).shape == (1000, 16) and "L0" in str(tokenizer.report(patches))

    rows, books, bias = torch.randn(9, 16), torch.randn(3, 8, 16), torch.zeros(3, 8)
    codes = ops.rvq_encode(rows, books, backend="torch")
    counts, sums = ops.codebook_stats(rows, books, codes)
    assert (
        ops.afe_rebalance(rows, codes[:, 0], books[0], counts[0].float(), sums[0], low=0.5, high=2, seed=0)
        >= 0
    )
    assert ops.head_loss(rows, books, bias, codes[:, 0] % 3, codes[:, 1]).shape == (9,)
    assert [own.shape for own in ops.head_sample(rows, books[0], bias[0], None)] == [(9,), (9, 8)]
    returns, volatility, horizon = np.array([0.1, -0.1]), np.full(2, 0.01), np.full(2, 64)
    assert ops.improvement_rewards(returns, -returns, returns, volatility, horizon, floor=0.1).min() > 0
    assert ops.rank_rewards(returns, returns, volatility, horizon).shape == (2,)
    assert ops.format_rewards([[1, 2, 3]], [True]).shape == (1,)
    with pytest.raises(InputError):
        ops.rvq_encode(rows[:, :3], books)
    with pytest.raises(BackendError):
        ops.rvq_encode(rows, books, backend="absent")
