"""The financial language: every patch of returns is the four tokens [S, L0, L1, L2].

A token is an index into the vocabulary of its own type, and its position alone gives that type.
"""

PATCH = 16
"""Returns in a patch."""

TOKEN_TYPES = ("S", "L0", "L1", "L2")
TOKENS_PER_PATCH = len(TOKEN_TYPES)
SHAPE_LEVELS = TOKENS_PER_PATCH - 1

MIN_PRICES = PATCH + 1
MAX_HORIZON = 256
MIN_PATHS, MAX_PATHS = 16, 65_536
REVISED_PATCHES = 4
"""The patches that the slow path writes, whatever the horizon."""
REVISED_STEPS = REVISED_PATCHES * PATCH
STAGES = ("tokenizer", "fast", "sft", "grpo")
PRECISIONS = ("auto", "int8", "full", "4bit", "8bit")
JUMPS = ("adjust", "keep")
PAGE_SUFFIXES = (".html", ".htm")
UNPRICED = ("error", "omit")
DECILES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
ROLLING_QUANTILES = (0.01, 0.5, 0.99)
SOME_FAILED = 3
"""A command's exit status when its output is written but lacks some series or origins."""
RISK_LEVELS, RISK_STEPS, RISK_PATHS = (0.975, 0.99), (1, 10), 4096
PERIODS = {
    "lehman": ("2008-09-12", "2008-11-20"),
    "us-downgrade": ("2011-07-22", "2011-08-08"),
    "yuan-devaluation": ("2015-08-10", "2015-08-25"),
    "volmageddon": ("2018-01-26", "2018-02-08"),
    "late-2018": ("2018-09-20", "2018-12-24"),
    "covid": ("2020-02-19", "2020-03-23"),
    "rates-2022": ("2022-01-03", "2022-10-12"),
    "yen-carry": ("2024-07-16", "2024-08-05"),
    "tariffs": ("2025-04-02", "2025-04-08"),
}
"""Falls of the stock market that can be replayed by name, each from one close to another."""


def patches_for(horizon: int) -> int:
    """Patches needed to cover `horizon` steps."""
    return -(-horizon // PATCH)
