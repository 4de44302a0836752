"""Tokenizers with and without AFE, on patches at every offset. A tenth of the series are held out."""

import argparse
from zlib import crc32

from dualcast.tokenizer import TokenizerConfig, compare_afe, patches_of, stream_prices

# All with the paper's greedy search.
CONFIGS = {
    "equation 2": TokenizerConfig(candidates=1),
    "dualcast tokenizer fit": TokenizerConfig(candidates=1, afe_low=1.0, reservoir=2**22),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.afe", description=__doc__)
    parser.add_argument("prices", nargs="+", help="files or folders")
    training, held_out = [], []
    for item_id, _, returns in patches_of(stream_prices(parser.parse_args().prices), stride=1):
        (training if crc32(item_id.encode()) % 10 else held_out).append(returns)
    print(f"fitted on {sum(map(len, training)):,} patches")
    for settings, config in CONFIGS.items():
        for name, report in compare_afe(training, held_out, config).items():
            print(f"\n{settings}, {name}\n{report}", flush=True)


if __name__ == "__main__":
    main()
