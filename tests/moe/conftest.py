from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from dualcast.data import as_news, as_prices
from dualcast.moe.checkpoint import Calibration, MoeCheckpoint
from dualcast.moe.config import HEADS, MoeConfig, TextConfig
from dualcast.moe.network import Network
from dualcast.pipeline.text_moe import TextMoE
from dualcast.train.recipe import DataConfig, MoeRecipe, ScheduleConfig

WORDS = ["profit", "soars", "loss", "deepens", "acme", "bolt", "says", "today", "again", "meeting"]


@pytest.fixture(scope="package")
def config(tmp_path_factory):
    """A tiny decoder, on a sentence-transformers model that averages random word vectors."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(["?", *WORDS])}, "?"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("encoder")
    encoder = SentenceTransformer(modules=[StaticEmbedding(tokenizer, embedding_dim=24)])
    encoder.save(str(folder), create_model_card=False)
    sizes = {"layers": 2, "width": 16, "attention_heads": 2, "expert_width": 8, "shared_width": 16}
    return MoeConfig("tiny", context=32, text=TextConfig(str(folder), width=24), **sizes)


@pytest.fixture
def network(config):
    """Random, heads included."""
    torch.manual_seed(0)
    network = Network(replace(config, reads_news=True))
    torch.nn.init.normal_(network.heads.weight, std=0.1)
    return network


@pytest.fixture
def model(network):
    """It gives prices and text different weights at each head."""
    walks = np.random.default_rng(0).standard_normal((2, 200, 64)).cumsum(-1).astype(np.float32)
    errors = np.concatenate([walks[..., :head] for head in HEADS], -1)
    return TextMoE(MoeCheckpoint(network, Calibration(np.linspace(0.3, 1, 8).reshape(2, 4), errors), "card"))


@pytest.fixture(scope="package")
def market():
    """Two series, with a headline every eighth day that foretells the sign of the next day's jump."""
    random, days = np.random.default_rng(0), pd.bdate_range("2018-01-01", periods=900)
    prices, news = [], []
    for name in ("Acme", "Bolt"):
        returns, marks = 0.01 * random.standard_normal(len(days)), np.arange(4, len(days) - 1, 8)
        signs = random.choice([-1, 1], len(marks))
        returns[marks + 1] += 0.04 * signs
        prices.append(
            pd.DataFrame({"item_id": name, "timestamp": days, "close": 50 * np.exp(returns.cumsum())})
        )
        texts = [f"{name} says {'profit soars' if sign > 0 else 'loss deepens'}" for sign in signs]
        stamps = days[marks].tz_localize("UTC") - pd.Timedelta(hours=1)
        news.append(pd.DataFrame({"item_id": name, "timestamp": stamps, "text": texts}))
    return SimpleNamespace(prices=as_prices(pd.concat(prices)), news=as_news(pd.concat(news)), days=days)


@pytest.fixture(scope="package")
def recipe(config):
    schedule = ScheduleConfig(steps=6, batch=6, learning_rate=0.02, validate_every=2, checkpoint_every=2)
    data = DataConfig(train_end="2019-12-31", validation_end="2020-12-31", simulated=0.0)
    return MoeRecipe(config, schedule, data=data, text_noise=0.2, validation_windows=120)
