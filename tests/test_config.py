"""Settings are checked, stay plain data, and are identified by their values."""

import pickle
from dataclasses import asdict, field, replace
from datetime import date

import numpy as np
import pytest

from dualcast.config import MAY_CHANGE, ModelConfig, TokenizerConfig, canonical
from dualcast.errors import InputError
from dualcast.model.adapter import Blend
from dualcast.train.recipe import BUILT_IN, DataConfig, ScheduleConfig, load_recipe
from dualcast.validated import Validated, parse


@pytest.mark.parametrize(
    ("make", "line"),
    [
        (lambda: TokenizerConfig(steps=0), "steps must be greater than or equal to 1, not 0"),
        (lambda: TokenizerConfig(codes=5), "codes must be a power of two from 4 up, not 5"),
        (lambda: ScheduleConfig(3, 2**63), "batch must be less than"),
        (lambda: replace(Blend(), drift_weight=np.nan), "drift_weight must be a finite number, not nan"),
        (lambda: parse(ScheduleConfig, {"stesp": 1, "batch": 1}), "unknown key stesp (known: steps, batch,"),
        (lambda: parse(ScheduleConfig, {"steps": True, "batch": 1}), "steps must be a valid integer"),
        (lambda: parse(ModelConfig, {}), "backbone is missing"),
        (lambda: parse(ModelConfig, []), "the settings must be an object"),
        (
            lambda: parse(ModelConfig, {"provenance": {"x": 1}}),
            "unknown key provenance.x (known: train_",
        ),
        (lambda: parse(ModelConfig, {"backbone": "b", "bits": 5}), "bits must be 4 or 8, not 5"),
        (
            lambda: parse(ModelConfig, {"backbone": "b", "vocabulary": {"position": "patch"}}),
            "vocabulary: a position",
        ),
        (lambda: DataConfig(simulated_volatility=[0.1]), "simulated_volatility has too few values"),
        (lambda: DataConfig(simulated_volatility=[1, 2, 3]), "simulated_volatility must have at most 2"),
        (lambda: DataConfig(simulated_volatility=[2, 1]), "simulated_volatility: the lower end must"),
        (lambda: DataConfig("20200101"), "train_end: write the date 20200101 as YYYY-MM-DD"),
    ],
)
def test_a_wrong_value_gives_one_line_that_names_its_key(make, line):
    with pytest.raises(InputError) as caught:
        make()
    assert str(caught.value).startswith(line) and "\n" not in str(caught.value)


def test_values_are_taken_as_people_write_them():
    assert parse(DataConfig, {"train_end": date(2020, 1, 31), "rescale": 1}) == DataConfig(
        "2020-01-31", rescale=1.0
    )
    assert type(TokenizerConfig(steps=np.int64(7)).steps) is int


@pytest.mark.parametrize("name", [path.stem for path in BUILT_IN.glob("*.toml")])
def test_a_recipe_is_plain_data(name):
    recipe = load_recipe(name)
    assert parse(type(recipe), asdict(recipe)) == pickle.loads(pickle.dumps(recipe)) == recipe


class Inner(Validated):
    size: int = 1


class Before(Validated):
    steps: int
    rate: float = 0.5


class After(Validated):
    rate: float = 0.5
    steps: int = 0
    inner: Inner = field(default_factory=Inner)
    spare: Inner | None = None
    every: int = field(default=1, metadata=MAY_CHANGE)


def test_canonical_text_depends_on_values_alone():
    assert canonical(Before(3, 2.0)) == canonical(After(2, 3, every=9)) == '{"rate":2,"steps":3}'
    assert canonical((np.float32(0.5), np.arange(2), {"b": 1, "a": None})) == '[0.5,[0,1],{"a":null,"b":1}]'
    changes = [{}, {"rate": 0.25}, {"steps": 1}, {"inner": Inner(2)}, {"spare": Inner()}]
    assert len({canonical(After(**change)) for change in changes}) == len(changes)
    with pytest.raises(TypeError):
        canonical(object())  # Its repr would hold an address.
