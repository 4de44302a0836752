"""What the backbone's depth adds: the `mini` recipe at several exit layers, and a GRU in their place.

    python -m bench.depth --data DIR... [--exclude ID...] [--beside CHECKPOINT...]

Each is trained briefly on the same windows, with dualcast-mini's tokenizer, and scored on validation dates
without events. Scores go to bench/results/depth, and a run goes on from what that holds. The times are
those of `pytest bench -k depth`.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from bench.corpus import add_data_arguments, corpus_of_mini
from dualcast import DualCast
from dualcast.distributed import ALONE
from dualcast.model.backbone import first_layers, load_backbone
from dualcast.model.checkpoint import Checkpoint
from dualcast.model.weights import Frozen
from dualcast.ops.linear_int8 import in_int8
from dualcast.train import loop
from dualcast.train.corpus import Corpus
from dualcast.train.fast.stages import embeddings_stage, new_network
from dualcast.train.fast.validation import price_scores, token_scores
from dualcast.train.recipe import ScheduleConfig, load_recipe

RESULTS = Path(__file__).parent / "results" / "depth" / "validation.json"
DEPTHS = (1, 2, 4, 8)
SCHEDULE = ScheduleConfig(steps=600, batch=16)
SETS, WINDOWS = ("us_daily", "cn_daily", "multi_daily"), 600
_WIDTH = 64
_CPU = torch.device("cpu")


class Gru(nn.Module):
    """As much of a transformers model as the fast path uses. Unlike the backbone, it is trained."""

    config = SimpleNamespace(num_hidden_layers=1, to_dict=dict)

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(1, _WIDTH).requires_grad_(False)
        self.words.weight.mul_(0.25)
        self.cell = nn.GRU(_WIDTH, _WIDTH, batch_first=True)
        with torch.no_grad():  # Update gates that start with memories of 1 to 20 patches.
            self.cell.bias_hh_l0[_WIDTH : 2 * _WIDTH] = torch.linspace(1, 20, _WIDTH).log()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.words

    def forward(self, inputs_embeds: Tensor, use_cache: bool) -> SimpleNamespace:
        return SimpleNamespace(last_hidden_state=self.cell(inputs_embeds)[0])


def trained(corpus: Corpus, depth: int | None) -> DualCast:
    """With no depth, the GRU."""
    recipe, tokenizer = load_recipe("mini"), Checkpoint.load().tokenizer
    config = replace(recipe.model, exit_layer=depth)
    whole_drift = replace(config, vocabulary=replace(config.vocabulary, drift_weight=1.0))
    recipe = replace(recipe, model=whole_drift, fast=replace(recipe.fast, embeddings=SCHEDULE))
    torch.manual_seed(0)
    body = in_int8(first_layers(load_backbone(config, _CPU, torch.float32), depth)) if depth else Gru()
    network = new_network(recipe, corpus, tokenizer, body)
    stage = embeddings_stage(recipe, corpus, tokenizer, network, Accelerator(cpu=True))
    stage = replace(stage, trained=network)
    optimiser = loop.new_optimiser(stage)
    for step in range(SCHEDULE.steps):
        loop.take_step(stage, optimiser, step, ALONE)
    network.requires_grad_(False).vocabulary.config = config.vocabulary
    backbone = Frozen.open(config, _CPU, None) if depth else Frozen.of(body)
    return DualCast(Checkpoint(config, tokenizer, network.vocabulary), backbone, int8=bool(depth))


def scores(model: DualCast, corpus: Corpus) -> dict[str, dict[str, float]]:
    """By set. Nats are of the model's own tokens, once standardised."""
    results, usual = {}, corpus.sampling
    for name in SETS:
        corpus.sampling = model.config.sampling
        nats = token_scores(model, corpus, name, WINDOWS)[0].tolist()
        corpus.sampling = usual
        prices = price_scores(model, corpus.trials(corpus.validation_origins(name, WINDOWS), model.context))
        means = {"S": nats[0], "L0": nats[1], "pinball": prices.pinball.mean(), "tails": prices.tails.mean()}
        results[name] = {score: round(float(value), 4) for score, value in means.items()}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_data_arguments(parser)
    parser.add_argument("--beside", nargs="+", default=[], help="saved models to score on the same windows")
    args = parser.parse_args()
    corpus = corpus_of_mini(args.data, args.exclude)
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    RESULTS.parent.mkdir(exist_ok=True)
    for source in [*DEPTHS, None, *args.beside]:
        name = source if isinstance(source, str) else f"{source} layers" if source else "GRU"
        if name not in results:
            model = DualCast.from_pretrained(source) if isinstance(source, str) else trained(corpus, source)
            results[name] = scores(model, corpus)
            RESULTS.write_text(json.dumps(results, indent=1) + "\n")
        print(name, results[name], flush=True)


if __name__ == "__main__":
    main()
