import json
import sys
from importlib import import_module

import numpy as np
import pytest
import torch

from bench.harness import toy_shape
from dualcast import ops
from dualcast.bench import machine
from dualcast.bench.case import OPERATORS, OURS, build
from dualcast.bench.run import Run, Timing, Work
from dualcast.cli import main


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "settle", lambda: None)
    monkeypatch.setattr(machine, "yardstick", lambda: (0.01, 1.0))


def bench(capsys, line):
    status = main(["bench", "--seconds=0", "--device=cpu", *line.split()])
    printed = capsys.readouterr()
    return status, " ".join((printed.out + printed.err).split())


def shuffled(result):
    """The same values in the wrong places."""
    if isinstance(result, tuple):
        return *result[:-1], shuffled(result[-1])
    return result.flip(0) if isinstance(result, torch.Tensor) else result[::-1]


def test_every_family_of_operators_has_a_case():
    assert {own.family for own in OPERATORS.values()} == set(ops.backends.OPERATORS)


@pytest.mark.parametrize(("name", "dtype"), [(n, d) for n, own in OPERATORS.items() for d in own.dtypes[:2]])
def test_a_case_agrees_with_its_peers_and_not_with_a_wrong_result(name, dtype):
    case = build(name, toy_shape(OPERATORS[name].shape), dtype, "cpu")
    ours, *others = (run() for run in case.contenders.values())
    assert others and all(case.agree(ours, other) for other in others)
    assert not case.agree(shuffled(ours), others[0])


def test_a_run_is_saved_only_if_asked_and_compared_at_its_own_shapes(capsys, tmp_path):
    line = "head-sample rank_rewards --rows 7 --width 33 --dtype bfloat16"
    status, text = bench(capsys, line)
    assert status == 0 and "rows=7 width=33 codes=1024 bfloat16" in text and "rows=7 float64" in text
    assert text.count("agrees") == 4 and not any(tmp_path.iterdir())
    assert (
        bench(capsys, f"{line} --save old.json")[0]
        == bench(capsys, "--compare old.json --save new.json")[0]
        == 0
    )
    old, new = (Run.load(name).timings for name in ("old.json", "new.json"))
    assert [own.work for own in old] == [own.work for own in new]
    assert "not run at this shape" in bench(capsys, "rank_rewards --rows 8 --compare old.json")[1]


@pytest.mark.parametrize("wrong", [np.zeros, lambda rows: np.full(rows, np.nan)])
def test_a_disagreement_fails_the_command_and_the_comparison_of_its_file(capsys, monkeypatch, wrong):
    monkeypatch.setattr(ops.backends.native(), "rank_rewards", lambda forecast, *rest: wrong(len(forecast)))
    status, text = bench(capsys, "rank_rewards format_rewards --save run.json")
    assert status == 1 and text.count("DISAGREES") == 2 and text.endswith("disagree for rank_rewards")
    assert bench(capsys, "--compare run.json run.json")[0] == 1


@pytest.mark.parametrize(
    ("seconds", "yardstick", "free", "hardware", "answer"),
    [
        ([1.02, 1.05], 1, 1, "A", "the same"),
        ([1.2, 1.22], 1, 1, "A", "slower"),
        ([0.5, 0.8], 1, 1, "A", "faster"),
        ([0.9, 1.5], 1, 1, "A", "too noisy to tell"),
        ([1.5, 1.52], 1, 0.6, "A", "too noisy to tell"),
        ([1.5, 1.52], 1.5, 1, "A", "too noisy to tell"),
        ([0.5, 0.52], 0.5, 1, "A", "too noisy to tell"),
        ([3.0, 3.02], 1.5, 1, "A", "slower"),
        ([1.5, 1.52], 1.5, 1, "B", "slower hardware was A, and is B"),
    ],
)
def test_a_change_is_named_only_if_noise_cannot_explain_it(
    capsys, seconds, yardstick, free, hardware, answer
):
    work = Work("dense", {"rows": 1}, "float32")
    Run("A", {}, [Timing(work, "cpp", {OURS: [1, 1.01]}, {}, [1], 1)]).save("old.json")
    Run(hardware, {}, [Timing(work, "cpp", {OURS: seconds}, {}, [yardstick], free)]).save("new.json")
    status, text = bench(capsys, "--compare old.json new.json")
    assert status == 0 and text.endswith(f"% {answer}")


def test_a_busy_machine_is_reported(capsys, monkeypatch):
    monkeypatch.setattr(machine, "yardstick", lambda: (0.01, 0.4))
    text = bench(capsys, "rank_rewards")[1]
    assert "other work took 60% of the cores' time" in text and "The machine was too noisy" in text


def test_without_torch_the_rewards_run_and_the_rest_say_what_to_install(capsys, monkeypatch):
    import_module("scipy.stats")  # Its import cannot bear a torch that is None.
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "dualcast.bench.network", raising=False)
    status, text = bench(capsys, "--rows 8")
    assert status == 0 and text.count("NumPy reference") == 3
    status, text = bench(capsys, "dense")
    assert status == 1 and "dense needs torch: pip install 'dualcast[torch]'" in text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rvq", "no operator 'rvq'; choose from rvq_encode"),
        ("rvq_encode --width 8", "--width does not apply"),
        ("simulate --dtype float16", "--dtype float16 does not apply"),
        ("dense --device cuda", "--device cuda does not apply"),
        ("decoder --width 100", "multiple"),
        ("simulate --steps 999", "up to 256 steps"),
        ("dense --rows 2000000000 --width 2000000", "not enough memory"),
        ("dense --save run.csv", "must end in"),
        ("--compare absent.json", "cannot read absent.json"),
        ("--compare other.json", "is not a run"),
    ],
)
def test_bad_options_are_explained(capsys, tmp_path, line, message):
    (tmp_path / "other.json").write_text(json.dumps({"rows": []}))
    status, text = bench(capsys, line)
    assert status == 1 and message in text
