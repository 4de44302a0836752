"""dualcast-mini's tokenizer beside the same fit without AFE, on the validation patches of every series."""

import argparse
from dataclasses import replace

from bench.corpus import add_data_arguments, corpus_of_mini
from dualcast import Tokenizer
from dualcast.model.checkpoint import BUNDLED
from dualcast.train.recipe import load_recipe


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.afe", description=__doc__)
    add_data_arguments(parser)
    args = parser.parse_args()
    recipe, shipped = load_recipe("mini"), Tokenizer.load(BUNDLED)
    training = corpus_of_mini(args.data, args.exclude).training_patches(recipe.tokenizer_patches, recipe.seed)
    plain = Tokenizer.fit(training, replace(shipped.config, afe=False))
    held_out = corpus_of_mini(args.data, []).validation_patches(1_000_000)
    for label, tokenizer in {"with AFE": shipped, "without AFE": plain}.items():
        print(label, tokenizer.report(held_out), sep="\n")
        tokenizer.config = replace(tokenizer.config, candidates=1)
        print(f"shape error with the greedy search: {tokenizer.report(held_out).shape_error:.4f}\n")


if __name__ == "__main__":
    main()
