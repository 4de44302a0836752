import shutil
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dualcast.data import BarTimes, NewsIndex, as_news
from dualcast.errors import CheckpointError
from dualcast.moe.config import MoeConfig, TextConfig
from dualcast.moe.text import JOINT, Embedder, cache_file, relevance, select, sentences, summarise

CPU = torch.device("cpu")
TAIL = "posts its results for the third quarter of the year on the usual day"
pieces = st.sampled_from(
    ["Acme ", "$ACME ", "$XYZ ", "rose. ", "Bolt ", "fell", " | ", "\n", "利润。", "\x1b"]
)
texts = st.lists(pieces, max_size=30).map("".join) | st.text(max_size=80)


def score(text, earlier=(), tagged=True, item_id="ACME"):
    return relevance(item_id, [*earlier, text], [True] * len(earlier) + [tagged])[-1]


def test_relevance_is_naming_times_focus_times_substance():
    assert score(f"$ACME {TAIL}") == 1.25
    assert score(f"A firm {TAIL}") == 0.25
    assert score(f"A firm {TAIL}. It is ACME") == 0.75
    assert score(f"$ACME $XYZ $ABC {TAIL}") == pytest.approx(1.25 / 3)
    assert score(f"$ACME {TAIL}", tagged=False) == 1.25 / 2
    assert score("$ACME posts its results") == 1.25 / 4
    assert score(f"ON Monday it {TAIL}", item_id="ON") == 0.25


def test_a_companys_name_is_learned_from_its_earlier_items():
    earlier = ["Zenith opens a plant", "Why Zenith fell", "Zenith and Nadir merge", "Markets rise"]
    assert score(f"Zenith {TAIL}", earlier) == 0.25 + 3 / 4
    assert score(f"Nadir {TAIL}", earlier) == 0.25 + 1 / 4


@given(st.lists(texts, max_size=6), st.lists(texts, max_size=3))
def test_a_score_depends_on_no_later_item(earlier, later):
    scores = relevance("ACME", earlier + later, [True] * len(earlier + later))
    assert scores[: len(earlier)].tolist() == relevance("ACME", earlier, [True] * len(earlier)).tolist()
    assert ((scores >= 0) & (scores <= 1.25)).all()


@given(texts, st.integers(1, 60))
def test_a_summary_fits_and_is_cut_from_the_text_in_order(text, characters):
    summary = summarise(text, characters)
    assert len(summary) <= characters
    remaining = iter(text)
    assert all(character in remaining for character in summary if character not in JOINT)


def test_a_summary_keeps_the_headline_and_the_sentence_on_its_topic():
    text = "Acme recalls brakes | Sign up for our newsletter. Acme Inc. recalls the brakes today. Ads follow."
    assert summarise(text, 60) == "Acme recalls brakes | Acme Inc. recalls the brakes today."


@pytest.mark.parametrize("unit", [" ", "$a.", "A. ", "http://"])
def test_the_longest_text_is_read_quickly(unit):
    text, start = "a" + unit * (200_000 // len(unit)) + "b", time.process_time()
    assert len(summarise(text, 100)) <= 100
    assert score(text) <= 1.25
    assert time.process_time() - start < 2


def test_each_bar_keeps_the_best_items_that_preceded_its_close():
    rows = [
        ("2024-03-04 20:59Z", f"ACME before the first close {TAIL}"),
        ("2024-03-05 14:00Z", f"ACME {TAIL}"),
        ("2024-03-05 15:00Z", f"ACME {TAIL}"),
        ("2024-03-05 16:00Z", "ACME is up"),
        ("2024-03-05 20:59Z", f"$ACME $XYZ {TAIL}"),
        ("2024-03-05 21:00Z", "ACME at the close"),
        ("2024-03-06 12:00Z", "$ACME 100%"),
        ("2024-03-07 21:00Z", "ACME at the last close"),
    ]
    news = NewsIndex(pd.DataFrame(rows, columns=["timestamp", "text"]).assign(item_id="ACME"))
    closes = BarTimes(pd.bdate_range("2024-03-04", "2024-03-07"), "XNYS")
    kept = select(news, "ACME", closes, MoeConfig())
    assert list(zip(kept["bar"], kept["text"], strict=True)) == [
        (0, rows[1][1]),
        (0, rows[4][1]),
        (1, rows[5][1]),
    ]
    assert select(news, "ACME", closes, MoeConfig(text=TextConfig(keep=1)))["bar"].tolist() == [0, 1]
    assert select(news, "XYZ", closes, MoeConfig()).empty


def test_with_the_open_a_bar_also_holds_the_next_morning_and_keeps_that_first():
    rows = [
        ("2024-03-05 14:00Z", f"ACME {TAIL}"),
        ("2024-03-05 15:00Z", f"ACME again {TAIL}"),
        ("2024-03-06 13:59Z", "ACME falls"),
        ("2024-03-06 14:00Z", "ACME at nine"),
        ("2024-03-06", "ACME that day"),
        ("2024-03-07 14:00Z", "ACME too late"),
    ]
    items = pd.concat(as_news(pd.DataFrame([row], columns=["timestamp", "text"])) for row in rows)
    prices = BarTimes(pd.bdate_range("2024-03-04", "2024-03-06"), "XNYS")
    kept = select(NewsIndex(items), "ACME", prices, MoeConfig(as_of="open"))
    assert list(zip(kept["bar"], kept["fresh"], kept["text"], strict=True)) == [
        (0, True, rows[2][1]),
        (0, False, rows[1][1]),
        (1, False, rows[4][1]),
        (1, False, rows[3][1]),
    ]


@pytest.mark.parametrize(
    "parts",
    [
        ["Mr. Musk met Dr. Lee and Sen. Warren on Jan. 5.", "Shares rose 3.5%.", "$TSLA is up."],
        ["Warner Bros. Discovery and J.P. Morgan Inc. Report Today.", "Is U.S. Steel No. 1?"],
        ["利润增长。", "股价上涨！"],
    ],
)
def test_a_title_or_an_abbreviation_ends_no_sentence(parts):
    assert sentences("Headline | " + " ".join(parts)) == ["Headline", *parts]


def test_a_text_is_embedded_once_and_not_stored(config):
    first = Embedder(config.text, CPU)(["profit soars", "loss deepens", "profit soars"])
    np.testing.assert_allclose(np.linalg.norm(first.astype(float), axis=1), 1, atol=1e-3)
    assert first[0].tolist() == first[2].tolist() != first[1].tolist()
    again = Embedder(config.text, CPU)
    assert again(["loss deepens"]).tolist() == first[1:2].tolist()
    assert "encoder" not in vars(again)
    assert b"profit" not in cache_file().read_bytes()


def test_another_encoder_shares_no_vector(config, tmp_path):
    Embedder(config.text, CPU)(["profit soars"])
    other = Embedder(
        replace(config.text, encoder=str(shutil.copytree(config.text.encoder, tmp_path / "e"))), CPU
    )
    other(["profit soars"])
    assert "encoder" in vars(other)


def test_a_damaged_cache_costs_only_a_warning(config, tmp_path, monkeypatch, caplog):
    expected = Embedder(config.text, CPU)(["profit soars"])
    monkeypatch.setenv("DUALCAST_CACHE", str(tmp_path))
    cache_file().write_text("not a database" * 100)
    assert Embedder(config.text, CPU)(["profit soars"]).tolist() == expected.tolist()
    assert caplog.text.count("not cached") == 1


def test_a_missing_or_wrong_encoder_is_a_clear_error(config, tmp_path):
    with pytest.raises(CheckpointError, match="cannot load or download the text encoder"):
        Embedder(replace(config.text, encoder=str(tmp_path / "gone")), CPU)(["a"])
    with pytest.raises(CheckpointError, match="has width 24"):
        Embedder(replace(config.text, width=32), CPU)(["a"])
