"""dualcast-mini's tokenizer with and without AFE, on the validation patches of every series."""

import argparse
from dataclasses import replace
from unittest import mock

from torch import Tensor

from bench.corpus import add_data_arguments, corpus_of_mini
from dualcast import Tokenizer
from dualcast.model.checkpoint import BUNDLED
from dualcast.tokenizer.fitting import ShapeTrainer
from dualcast.train.recipe import load_recipe


def seed_at_random(trainer: ShapeTrainer, latents: Tensor) -> None:
    """The textbook start, which ignores the data and so leaves AFE something to repair."""
    trainer.ema_sum.copy_(trainer.codec.codebooks.normal_())
    trainer.ema_count.fill_(1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.afe", description=__doc__)
    add_data_arguments(parser)
    args = parser.parse_args()
    recipe, shipped = load_recipe("mini"), Tokenizer.load(BUNDLED)
    corpus = corpus_of_mini(args.data, args.exclude)
    held_out = corpus_of_mini(args.data, []).validation_patches(1_000_000)

    def fit(afe: bool) -> Tokenizer:
        patches = corpus.training_patches(recipe.tokenizer_patches, recipe.seed)
        return Tokenizer.fit(patches, replace(shipped.config, afe=afe))

    tokenizers = {"with AFE": shipped, "without AFE": fit(False)}
    with mock.patch.object(ShapeTrainer, "_seed_codebooks", seed_at_random):
        tokenizers |= {"random start, with AFE": fit(True), "random start, without AFE": fit(False)}
    for label, tokenizer in tokenizers.items():
        print(label, tokenizer.report(held_out), sep="\n")
        tokenizer.config = replace(tokenizer.config, candidates=1)
        print(f"shape error with the greedy search: {tokenizer.report(held_out).shape_error:.4f}\n")


if __name__ == "__main__":
    main()
