import os
import tomllib
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when a kernel is defined, so it is set before any test module is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# No result may depend on whether this processor has bfloat16. A test that wants it takes the fixture.
torch.cpu._is_avx512_bf16_supported = lambda: False

settings.register_profile(
    "dualcast",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("dualcast")


def pytest_collection_modifyitems(items):
    """Training's tests are the longest, so they go first and the workers of `make test` end together."""
    items.sort(key=lambda item: item.path.parent.name != "train")


@pytest.fixture
def bfloat16(monkeypatch):
    """The processor seems to have bfloat16. Where it has none, torch emulates it."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)


@pytest.fixture
def select_isa():
    from dualcast import _C as native

    before = native.isa()
    yield native.set_isa
    native.set_isa(before)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def tiny_config(architecture="qwen3", **changes):
    from transformers import AutoConfig

    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    return AutoConfig.for_model(architecture, **sizes | heads | {"initializer_range": 0.1} | changes)


@pytest.fixture(scope="session")
def make_backbone():
    """Builds a tiny causal LM with random weights, norms included."""
    from transformers import AutoModelForCausalLM

    def make(architecture="qwen3", **changes):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(tiny_config(architecture, **changes))
        for name, parameter in model.requires_grad_(False).named_parameters():
            if "norm" in name:
                parameter.uniform_(0.5, 1.5)
        return model.eval()

    return make


@pytest.fixture(scope="session")
def text_tokenizer():
    from bench.chat import small_tokenizer

    return small_tokenizer()


@pytest.fixture(scope="session")
def headlines():
    """An item about each of `walks` every seventh business day, late in the evening."""
    days = pd.bdate_range("2015-01-01", periods=700)[::7].tz_localize("UTC") + pd.Timedelta(hours=23)
    words = np.random.default_rng(0).choice(["soars", "sinks", "swings", "meets"], (len(days), 12))
    rows = [
        (f"walk{i:02}", day, f"Acme {word} {n}")
        for n, day in enumerate(days)
        for i, word in enumerate(words[n])
    ]
    return pd.DataFrame(rows, columns=["item_id", "timestamp", "text"])


@pytest.fixture(scope="session")
def walks():
    """Twelve random walks of 700 business days, whose volatilities differ a lot."""
    random = np.random.default_rng(0)
    returns = random.standard_normal((700, 12)) * np.geomspace(0.005, 0.04, 12)
    days = pd.bdate_range("2015-01-01", periods=700)
    wide = pd.DataFrame(100 * np.exp(returns.cumsum(0)), days, [f"walk{i:02}" for i in range(12)])
    return (
        wide.rename_axis("timestamp").reset_index().melt("timestamp", var_name="item_id", value_name="close")
    )


@pytest.fixture(scope="session")
def tiny_recipe(tmp_path_factory, make_backbone, text_tokenizer):
    """The path of a recipe that trains on a tiny random Qwen3 in seconds."""
    folder = tmp_path_factory.mktemp("recipe")
    make_backbone(vocab_size=384).save_pretrained(folder / "backbone")
    text_tokenizer.save_pretrained(folder / "backbone")
    (folder / "tiny.toml").write_text(f"""
        tokenizer_patches = 8000
        report_windows = 16
        int8_windows = 4
        news_windows = 12
        [model]
        name = "tiny"
        backbone = '{folder / "backbone"}'
        vocabulary = {{ head_rank = 16, embedding_scale = 10.0 }}
        sampling = {{ context_patches = 4, trajectories = 4, paths = 256 }}
        [model.slow]
        rank = 4
        history_patches = 2
        news_tokens = 24
        rationale_tokens = 8
        system = ""
        question = "Well?"
        bridge = "So"
        [compute]
        bfloat16 = false
        [tokenizer]
        codes = 32
        steps = 60
        batch = 256
        afe_every = 20
        [fast]
        window_patches = 8
        head_windows = 200
        validation_windows = 8
        embeddings = {{ steps = 40, batch = 8, learning_rate = 0.05, checkpoint_every = 10 }}
        heads = {{ steps = 80, batch = 256, learning_rate = 0.05 }}
        [fine_tune]
        window_patches = 8
        validation_windows = 8
        embeddings = {{ steps = 10, batch = 8, learning_rate = 0.01 }}
        [sft]
        temperature = 1.0
        schedule = {{ steps = 6, batch = 4, learning_rate = 0.003, checkpoint_every = 2 }}
        [grpo]
        group = 3
        schedule = {{ steps = 4, batch = 4, learning_rate = 0.001, checkpoint_every = 2 }}
    """)
    return folder / "tiny.toml"


@pytest.fixture(scope="session")
def shrunk_recipe(tiny_recipe):
    """A built-in Qwen3-8B recipe with only its sizes changed, so that it runs on the tiny Qwen3."""
    from dualcast.train.recipe import BUILT_IN, Recipe
    from dualcast.validated import parse

    def shrink(name, **model):
        table = tomllib.loads((BUILT_IN / f"{name}.toml").read_text())
        table |= {"tokenizer_patches": 2000, "report_windows": 2, "news_windows": 2, "int8_windows": 1}
        table["tokenizer"] = table.get("tokenizer", {}) | {"codes": 16, "steps": 5, "batch": 128}
        table["model"] |= {"backbone": str(tiny_recipe.parent / "backbone"), **model}
        if "exit_layer" in table["model"]:
            table["model"]["exit_layer"] = 1
        table["model"]["slow"] |= {"news_tokens": 16, "rationale_tokens": 4, "question": "?"}
        table["fast"]["validation_windows"] = 2
        for schedule in (table["fast"]["embeddings"], table["sft"]["schedule"], table["grpo"]["schedule"]):
            schedule |= {"steps": 2, "batch": 2, "micro_batch": 1, "learning_rate": 0.01}
        return parse(Recipe, table)

    return shrink


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory, tiny_recipe, walks):
    from dualcast.train.recipe import load_recipe
    from dualcast.train.run import train

    folder = tmp_path_factory.mktemp("model")
    train(load_recipe(str(tiny_recipe)), {"walks": walks}, folder, progress=False)
    return folder


@pytest.fixture(scope="session")
def patch_recipe(tiny_recipe):
    """An exit layer, a position for each patch, and standardised returns."""
    text = tiny_recipe.read_text().replace("embedding_scale = 10.0", 'position = "patch"')
    filters = "rhythm = true, follows_trends = true, echo_share = 0.3, leverage = 0.3, range_share = 0.5"
    text = text.replace("paths = 256", f"paths = 256, {filters}").replace("rank = 4", "rank = 4\ntilt = true")
    path = tiny_recipe.with_name("patch.toml")
    path.write_text(text.replace('name = "tiny"', 'name = "tiny"\nexit_layer = 1'))
    return path


@pytest.fixture(scope="session")
def patch_checkpoint(tmp_path_factory, patch_recipe, walks):
    from dualcast.train.recipe import load_recipe
    from dualcast.train.run import train

    folder = tmp_path_factory.mktemp("patch")
    train(load_recipe(str(patch_recipe)), {"walks": walks}, folder, progress=False)
    return folder


@pytest.fixture(scope="session")
def one_pass_checkpoint(tmp_path_factory, patch_recipe, walks):
    """As dualcast-mini is."""
    from dualcast.train.recipe import load_recipe
    from dualcast.train.run import train

    folder, path = tmp_path_factory.mktemp("one-pass"), patch_recipe.with_name("one-pass.toml")
    path.write_text(
        patch_recipe.read_text().replace('"patch"', '"patch", one_pass = true') + "[data]\nstale = 0.2"
    )
    train(load_recipe(str(path)), {"walks": walks}, folder, progress=False)
    return folder


@pytest.fixture(scope="session")
def slow_checkpoint(tmp_path_factory, tiny_recipe, walks, headlines):
    """All four stages, with the paper's frozen heads."""
    from dualcast.data import as_news
    from dualcast.train.recipe import load_recipe
    from dualcast.train.run import train

    folder, news = tmp_path_factory.mktemp("slow"), {"walks": as_news(headlines)}
    train(load_recipe(str(tiny_recipe)), {"walks": walks}, folder, news=news, progress=False)
    return folder


@pytest.fixture(scope="session")
def revising(slow_checkpoint):
    """That model, with weights that let a revision move the forecast."""
    from dualcast import DualCast
    from dualcast.model.adapter import Blend
    from dualcast.model.checkpoint import Checkpoint

    saved = Checkpoint.load(slow_checkpoint)
    adapters = {stage: own._replace(blend=Blend(1.0, 0.5)) for stage, own in saved.adapters.items()}
    return DualCast.from_checkpoint(replace(saved, adapters=adapters), torch.device("cpu"), "full")


@pytest.fixture
def make_writer(make_backbone, text_tokenizer, tiny_checkpoint):
    """Builds a writer with a random adapter on the named runner, the scorer of its replies, and questions."""
    from dualcast.decode import runners
    from dualcast.model.adapter import Adapter, with_lora
    from dualcast.model.backbone import without_text_head
    from dualcast.model.checkpoint import Checkpoint
    from dualcast.model.weights import Frozen
    from dualcast.paper.policy import Language, Question, Regimes, Scorer
    from dualcast.paper.prompt import Chat, Prompter
    from dualcast.paper.writer import Writer

    def make(runner, tilt, device="cpu", words=8, generation=None, **sizes):
        saved, whole = Checkpoint.load(tiny_checkpoint), make_backbone(vocab_size=384, **sizes)
        whole.generation_config.update(**generation or {})
        config = replace(saved.config.slow, tilt=tilt, layers=1, rationale_tokens=words)
        prompter, backbone = Prompter(Chat(text_tokenizer), config, 32), without_text_head(whole)
        backbone.text_head.bias = torch.nn.Parameter(torch.zeros(384), requires_grad=False)
        backbone.text_head.bias[prompter.turn.stop] = 3.0  # So that some rationales end early.
        adapter = Adapter.new(backbone, config)
        for name, parameter in adapter.named_parameters():
            parameter.data.normal_(std=0.02 if "tilt" in name else 0.2)
        for module in (whole, adapter, saved.vocabulary):
            module.to(device)
        frozen = Frozen.of(backbone)
        language = Language(frozen, prompter, saved.vocabulary, saved.tokenizer)
        base = {
            "torch": runners.LayerRunner,
            "triton": lambda weights: runners.TritonRunner(weights, capturable=device != "cpu"),
            "int8": lambda weights: runners.Int8Runner(frozen, None, 128),
            "transformers": lambda weights: runners.TransformersRunner(backbone),
        }[runner](frozen.weights(None, 128))
        parts = base.adapted(adapter), runners.text_projection(frozen, base), adapter.tilt
        scorer = Scorer(language, with_lora(backbone, adapter), adapter, backbone.text_head.weight)
        questions = [
            Question([5, -3, 9, -40] * n, torch.randn(4, 4, 32).log_softmax(-1).half()) for n in (2, 5)
        ]
        return Writer(language, Regimes(saved.tokenizer), *parts), scorer, questions

    return make


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """The user's cache is left alone, and cannot answer for the code under test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DUALCAST_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
