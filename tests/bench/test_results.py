import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench import report, store
from bench.harness import Bench
from bench.store import OURS, Row

SUITE = """
import pytest

TABLE = "sums"

@pytest.mark.parametrize("contender", ["peer", "dualcast", "wrong peer"])
def test_sum(bench, contender):
    total = bench.time("Sum", contender, lambda: sum(range(9)), target=2, flops=9)
    bench.note(passes=4)
    assert total == 36 + (contender == "wrong peer")
"""


def one_run(ours, peer, work="Search", table="forecasts", date="2030-01-01"):
    rows = [
        Row(work, "peer", peer, 0, 3, target=2, rate=1 / peer, table=table, date=date),
        Row(work, OURS, ours, 0, 3, rate=1 / ours, unit="series", table=table, date=date),
    ]
    store.set_ratios(rows)
    return rows


def test_a_suite_saves_only_the_rows_whose_results_agree(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    command = [sys.executable, "-m", "pytest", "-p", "bench.conftest", "--toy", "--results=saved"]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    assert subprocess.run(command, cwd=tmp_path, env=environment).returncode == 1
    assert not (tmp_path / ".benchmarks").exists()
    ((hardware, (peer, ours)),) = store.load(tmp_path / "saved").items()
    assert hardware.endswith("toy sizes")
    assert (peer.ratio, peer.target, peer.notes) == (peer.seconds / ours.seconds, 2, {"passes": 4})
    assert ours.table == "sums"
    assert "torch" in ours.versions
    assert "sgemm" in ours.limit


def test_a_partial_run_replaces_only_its_own_rows(tmp_path):
    store.save(tmp_path, "CPU", one_run(1, 3) + one_run(1, 5, "Fit"))
    store.save(tmp_path, "GPU", one_run(1, 7))
    store.save(tmp_path, "CPU", one_run(2, 8))
    assert store.load(tmp_path) == {"CPU": one_run(2, 8) + one_run(1, 5, "Fit"), "GPU": one_run(1, 7)}


def test_contenders_take_turns_and_a_blocks_first_round_is_not_counted():
    bench, calls = Bench(torch.device("cpu"), False, None), []
    functions = {name: lambda name=name: calls.append(name) or len(calls) for name in "ab"}
    assert bench.race("Work", functions, blocks=2, rounds={"a": 2}, targets={"b": 3}) == {"a": 7, "b": 8}
    assert "".join(calls) == "aaabaaab"
    assert [(row.rounds, row.target) for row in bench.rows] == [(4, None), (2, 3)]


def test_the_page_gets_the_latest_cpu_and_every_gpu_between_its_markers(tmp_path):
    page = tmp_path / "performance.md"
    slots = [f"<!-- table: {name} -->\nstale\n<!-- end -->\n" for name in ("machine", "forecasts", "gpu")]
    page.write_text("prose\n".join(["", *slots, ""]))
    results = {
        "old CPU": one_run(1, 9, date="2029-12-31"),
        "new CPU": one_run(0.002, 0.003) + one_run(1, 5, "Fit"),
        "a GPU": one_run(1, 7, table=store.GPU),
    }
    report.update(page, results)
    text = page.read_text()
    assert text.count("prose\n") == 4 and "stale" not in text and "old CPU" not in text
    assert "|Search|2 ms|peer|3 ms|1.5 x|2 x: **missed**|500 series/s|" in text
    assert "|Fit|1 s|peer|5 s|5 x|2 x: met|" in text
    assert "|7 x|" in text.partition("a GPU")[2]
    assert ">333<" in page.with_suffix(".svg").read_text()
    report.update(page, results)
    assert page.read_text() == text


def test_a_goal_that_is_no_ratio_has_a_verdict_too():
    rows = [Row(work, OURS, 0.004, 0, 3, goal="5 ms", met=work == "a") for work in "ab"]
    assert report.table(rows).splitlines()[2:] == ["|a|4 ms|5 ms: met|", "|b|4 ms|5 ms: **missed**|"]


def test_work_without_a_peer_has_a_column_for_each_way_of_doing_it():
    rows = [Row("a", "Python", 1.0, 0, 3), Row("a", "Command", 2.0, 0, 3, notes={"MB": 9})]
    lines = report.table([*rows, Row("b", "Command", 3.0, 0, 3)]).splitlines()
    assert lines == ["|Work|Python|Command|", "|---|---|---|", "|a|1 s|2 s, 9 MB|", "|b||3 s|"]


def test_a_page_without_markers_is_left_alone(tmp_path):
    page = tmp_path / "performance.md"
    page.write_text("prose")
    with pytest.raises(ValueError, match="needs the line"):
        report.update(page, {"CPU": one_run(1, 3)})
    assert page.read_text() == "prose"
