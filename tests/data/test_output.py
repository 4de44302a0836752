import csv
import json
import subprocess
import sys

import pandas as pd
import pytest

from dualcast.display import terminal_frame, terminal_table, terminal_text
from dualcast.errors import InputError
from dualcast.results.saving import write_table


def test_csv_holds_no_formula_and_numbers_stay_numbers(tmp_path):
    ids = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "a\r=1", "AAPL"]
    write_table(pd.DataFrame({"item_id": pd.Categorical(ids), "=x": -1.5}), tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["item_id", "'=x"]
    assert rows == [[f"'{text}", "-1.5"] for text in ids[:-2]] + [["a\n=1", "-1.5"], ["AAPL", "-1.5"]]


def test_json_is_strict_and_exact(tmp_path):
    frame = pd.DataFrame(
        {"id": "茅台", "day": pd.to_datetime(["2024-01-02", None]), "x": [1.2345678912e-12, float("inf")]}
    )
    write_table(frame, tmp_path / "a.json")
    assert json.loads((tmp_path / "a.json").read_bytes()) == [
        {"id": "茅台", "day": "2024-01-02", "x": 1.2345678912e-12},
        {"id": "茅台", "day": None, "x": None},
    ]


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "a.parquet").write_text("old")
    with pytest.raises(ValueError, match="convert"):
        write_table(pd.DataFrame({"x": [1, object()]}), tmp_path / "a.parquet")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.xlsx", "must end in"), ("folder.csv", "a folder"), ("file/a.csv", "not a folder")],
)
def test_bad_target(tmp_path, name, message):
    (tmp_path / "folder.csv").mkdir(), (tmp_path / "file").touch()
    with pytest.raises(InputError, match=message):
        write_table(pd.DataFrame({"x": [1]}), tmp_path / name)


def test_terminal_text_cannot_move_the_cursor():
    assert terminal_text("\x1b[2J茅台\n\u202e") == r"\x1b[2J茅台\n\u202e"
    assert terminal_text("a" * 99, 10) == "aaaaaaa..."


def test_wide_characters_line_up():
    assert terminal_table([["茅台", 1], ["A", 22]]) == ["茅台   1", "A     22"]
    assert terminal_table([["e\u0301", "x"], ["ab", "yz"]], left=(0, 1)) == ["e\u0301   x", "ab  yz"]


def test_a_tables_cells_stay_text():
    cells = ["000001", "1e5", "[bold]a[/bold]", "\x1b[2J", "a\nb"]
    lines = terminal_frame(pd.DataFrame({"series": cells})).splitlines()
    assert lines == ["series", "000001", "1e5", "[bold]a[/bold]", r"\x1b[2J", r"a\nb"]


def test_reading_needs_no_torch():
    heavy = {"torch", "matplotlib", "exchange_calendars"}
    code = f"import sys, dualcast.results.forecast; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
