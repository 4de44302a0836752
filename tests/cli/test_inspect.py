import io
import os
import subprocess
import sys

import pytest

from dualcast.cli import build_parser, main, reading
from dualcast.errors import InputError


def test_prices(tmp_path, capsys):
    calendars = pytest.importorskip("exchange_calendars")
    days = calendars.get_calendar("XNYS", start="2023-01-03", end="2024-01-31").sessions
    rows = [f"{day:%m/%d/%Y},1,{100 if day.year == 2023 else 25}" for day in days]
    (tmp_path / "ACME.csv").write_text(
        "\n".join(["Date,Close,Adj Close", "01/02/2023,null,null", *rows, rows[0]])
    )
    assert main(["inspect", str(tmp_path / "ACME.csv")]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    for words in (
        "time: 'Date' price: 'Adj Close'",
        "dropped, no price: 1 (first at row 2)",
        "dropped, repeated: 1",
        "time zone: none; plain dates",
        "ACME 271 2023-01-03 2024-01-31 25 1 day XNYS (America/New_York)",
        "at 2024-01-02, like a 4:1 split",
    ):
        assert words in shown


def test_a_terminal_that_knows_only_ascii(tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text("date,茅台\n2024-01-02,5\n", encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["inspect", str(tmp_path / "a.csv")]) == 0
    assert rb"\u8305\u53f0" in sys.stdout.buffer.getvalue()


def test_news(tmp_path, capsys):
    (tmp_path / "n.csv").write_text("date,headline,stock\n2024-01-02,Up,A\n2024-01-03 10:00Z,Down,\n")
    assert main(["inspect", str(tmp_path / "n.csv")]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    for words in ("text: 'headline'", "2 items", "1 with only a date", "(every series) 1"):
        assert words in shown


def test_prices_and_news_named_together(tmp_path, capsys):
    (tmp_path / "n.csv").write_text("date,headline\n2024-01-02,Up\n")
    (tmp_path / "p.csv").write_text("date,close\n2024-01-02,5\n")
    assert main(["inspect", str(tmp_path / "p.csv"), str(tmp_path / "n.csv")]) == 0
    shown = capsys.readouterr().out
    assert "1 prices in 1 series" in shown and "1 items of news" in shown


def test_a_folder_of_all_three(tmp_path, capsys):
    (tmp_path / "n.csv").write_text("date,headline\n2024-01-02,Up\n")
    (tmp_path / "p.csv").write_text("date,close,volume,rsi\n2024-01-02,5,9,50\n")
    (tmp_path / "e.csv").write_text("symbol,earnings_date,when\nKO,2024-04-30,bmo\n")
    assert main(["inspect", str(tmp_path)]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    for words in ("not used: 'rsi'", "volume: 'volume'", "1 items of news", "1 earnings, before the open"):
        assert words in shown


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_full_disk_is_named_in_one_line(tmp_path, unbuffered):
    (tmp_path / "n.csv").write_text("date,headline\n2024-01-02,Up\n")
    words = [sys.executable, "-m", "dualcast", "inspect", tmp_path / "n.csv"]
    with open("/dev/full", "w") as full:
        environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
        result = subprocess.run(words, stdout=full, stderr=subprocess.PIPE, text=True, env=environment)
    assert result.returncode == 1
    assert result.stderr == "dualcast: error: cannot write the output: No space left on device\n"


@pytest.mark.parametrize("kind", ["news", "events"])
def test_a_message_about_news_or_events_names_their_own_option(tmp_path, kind):
    (tmp_path / "a.csv").write_text("date,ticker,headline\n01/02/2024,KO,Up\n")
    load, words = (
        getattr(reading, f"load_{kind}"),
        ["forecast", "p.csv", f"--{kind}", str(tmp_path / "a.csv")],
    )
    with pytest.raises(InputError, match=f"--{kind}-date-order"):
        load(build_parser("forecast").parse_args(words))
    found = load(build_parser("forecast").parse_args([*words, f"--{kind}-date-order", "dmy"]))
    assert f"{found['timestamp'][0]:%F}" == "2024-02-01"
