"""What the backbone adds: a unigram and a small GRU in its place, on the same tokens, heads and sampler.

python -m bench.ablation train --data DIR... [--exclude ID...]   # writes runs/ablation/gru.safetensors
python -m bench.ablation nats --data DIR... [--exclude ID...]    # validation nats of all three
python -m dualcast backtest PRICES --model dualcast --model bench.ablation:gru --model bench.ablation:unigram
"""

import argparse
import logging
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
from accelerate import Accelerator
from safetensors.torch import load_file
from torch import Tensor, nn

from bench.corpus import add_data_arguments, corpus_of_mini
from dualcast import DualCast
from dualcast.config import VocabularyConfig
from dualcast.grammar import TOKEN_TYPES
from dualcast.model.backbone import start_embedding
from dualcast.model.checkpoint import Checkpoint
from dualcast.model.fast import FastModel
from dualcast.model.vocabulary import Vocabulary
from dualcast.train import fast, loop
from dualcast.train.corpus import Corpus
from dualcast.train.recipe import ScheduleConfig, load_recipe
from dualcast.train.validation import token_scores

STATE = Path("runs/ablation/gru.safetensors")
WIDTH = 64
VOCABULARY = VocabularyConfig(head_rank=64)
SCHEDULE = ScheduleConfig(steps=1500, batch=32, learning_rate=0.01, checkpoint_every=500)
"""About as many windows as dualcast-mini sees in its two stages."""


class Gru(nn.Module):
    """As much of a transformers model as the fast path uses."""

    config = SimpleNamespace(model_type="gru")

    def __init__(self) -> None:
        super().__init__()
        self.start = nn.Embedding(1, WIDTH).requires_grad_(False)
        self.cell = nn.GRU(WIDTH, WIDTH, batch_first=True)
        with torch.no_grad():  # Update gates that start with memories of 1 to 80 tokens.
            self.cell.bias_hh_l0[WIDTH : 2 * WIDTH] = torch.linspace(1, 80, WIDTH).log()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.start

    def forward(self, inputs_embeds: Tensor, use_cache: bool) -> SimpleNamespace:
        return SimpleNamespace(last_hidden_state=self.cell(inputs_embeds)[0])


def _untrained(mini: Checkpoint) -> FastModel:
    backbone = Gru()
    vocabulary = Vocabulary(VOCABULARY, mini.vocabulary.features, WIDTH, embedding_size=0.5)
    vocabulary.log_frequency.copy_(mini.vocabulary.log_frequency)
    return FastModel(backbone, vocabulary, start_embedding(backbone))


def _forecaster(name: str, mini: Checkpoint, model: FastModel) -> DualCast:
    model.requires_grad_(False)
    return DualCast(
        Checkpoint(replace(mini.config, name=name), mini.tokenizer, model.vocabulary), model.backbone
    )


def gru() -> DualCast:
    mini = Checkpoint.load()
    model, saved = _untrained(mini), load_file(STATE)
    model.load_state_dict({name: saved[f"weights/{name}"] for name in model.state_dict()})
    return _forecaster("gru", mini, model)


def unigram() -> DualCast:
    """Heads with zero rows leave only their bias, the training frequencies."""
    mini = Checkpoint.load()
    torch.manual_seed(0)
    model = _untrained(mini)
    for parameter in model.vocabulary.head.parameters():
        nn.init.zeros_(parameter)
    return _forecaster("unigram", mini, model)


def train(mini: Checkpoint, corpus: Corpus) -> None:
    recipe = load_recipe("mini")
    recipe = replace(recipe, fast=replace(recipe.fast, embeddings=SCHEDULE))
    torch.manual_seed(0)
    model, accelerator = _untrained(mini), Accelerator(cpu=True)
    stage = fast.embeddings_stage(recipe, corpus, mini.tokenizer, model, accelerator)
    loop.run(replace(stage, name="gru", trained=model), accelerator, STATE, progress=True)


def print_nats(corpus: Corpus) -> None:
    models = [DualCast.from_pretrained(), gru()]
    print("set, model,", ", ".join(TOKEN_TYPES))
    for name in corpus.sets:
        if windows := corpus.validation_windows(name, 1000, models[0].sampler.config.context_patches):
            scores = [token_scores(model, windows, corpus.plain_patches(name)) for model in models]
            rows = {"unigram": scores[0][1], "the set's unigram": scores[0][2]}
            rows |= {model.name: nats[0] for model, nats in zip(models, scores, strict=True)}
            for label, nats in rows.items():
                print(name, label, *(f"{value:.3f}" for value in nats), sep=", ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["train", "nats"])
    add_data_arguments(parser)
    args = parser.parse_args()
    logging.getLogger("dualcast").setLevel(logging.INFO)
    if args.action == "train":
        train(Checkpoint.load(), corpus_of_mini(args.data, args.exclude))
    else:
        print_nats(corpus_of_mini(args.data, args.exclude))


if __name__ == "__main__":
    main()
