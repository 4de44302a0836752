"""Fitting the tokenizer: gradient steps for the codec, moving averages for the codebooks, and AFE."""

from collections import deque

import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

from dualcast.config import TokenizerConfig
from dualcast.distributed import ALONE, Team
from dualcast.errors import InputError
from dualcast.grammar import PATCH
from dualcast.ops import afe_rebalance, codebook_stats, rvq_encode
from dualcast.tokenizer import summary
from dualcast.tokenizer.patches import normalise, renormalise
from dualcast.tokenizer.shape import ShapeCodec, rotate_to
from dualcast.tokenizer.stream import Corpus, Reservoir, batches

RESERVOIR = 1 << 20
"""Patches kept for the closing steps and the summary codebook."""
CLOSING_SHARE = 0.2
SUMMARY_POINTS_PER_CODE = 256


class ShapeTrainer:
    """A team divides the search and shares its codes, so statistics and AFE see the whole batch."""

    def __init__(self, codec: ShapeCodec, config: TokenizerConfig, team: Team = ALONE) -> None:
        self.codec, self.config, self.team = codec, config, team
        self.optimiser = torch.optim.Adam(codec.parameters(), config.learning_rate, fused=True)
        self.ema_count = codec.codebooks.new_zeros(codec.codebooks.shape[:2])
        self.ema_sum = torch.zeros_like(codec.codebooks)
        self.pool: deque[Tensor] = deque(maxlen=config.afe_pool)
        self.steps = 0

    def step(self, shapes: Tensor, pace: float = 1.0) -> None:
        """One update. `pace` scales the learning rate and the moving average's step, to settle at the end."""
        codec, config = self.codec, self.config
        latents = codec.encoder(shapes)
        fixed = latents.detach()
        if self.steps == 0:
            self._seed_codebooks(fixed)
        codes = self._search(fixed, codec.codebooks)
        quantised = codec.codewords(codes)
        decoded = renormalise(codec.decoder(rotate_to(latents, quantised)))
        loss = F.mse_loss(decoded, shapes) + config.commitment * F.mse_loss(latents, quantised)
        self.optimiser.param_groups[0]["lr"] = config.learning_rate * pace
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()

        counts, sums = codebook_stats(fixed, codec.codebooks, codes)
        # Early on the average has few batches behind it and may move faster.
        weight = max((1 - config.ema_decay) * pace, 4 / (self.steps + 8) * pace)
        self.ema_count.lerp_(counts, weight)
        self.ema_sum.lerp_(sums, weight)
        alive = self.ema_count[..., None] > 1e-12
        torch.where(alive, self.ema_sum / self.ema_count[..., None], codec.codebooks, out=codec.codebooks)

        self.steps += 1
        if config.afe:
            self.pool.append(fixed)
            if self.steps % config.afe_every == 0 and pace == 1.0:
                self._rebalance()
        # A GPU sums in no fixed order, so copies of the codec would drift apart.
        self.team.agree(*codec.parameters(), codec.codebooks, self.ema_count, self.ema_sum)

    def _search(self, latents: Tensor, codebooks: Tensor) -> Tensor:
        team = self.team
        if team.size == 1:
            return rvq_encode(latents, codebooks)
        codes = latents.new_zeros(len(latents), len(codebooks), dtype=torch.int64)
        codes[team.rank :: team.size] = rvq_encode(latents[team.rank :: team.size], codebooks)
        return team.add_up(codes)

    def _seed_codebooks(self, latents: Tensor) -> None:
        """Start each level from shrunken samples of the residuals that reach it."""
        residuals = latents
        for codebook in self.codec.codebooks:
            picks = torch.randperm(max(len(latents), len(codebook)))[: len(codebook)] % len(latents)
            codebook.copy_(0.5 * residuals[picks] + 1e-3 * torch.randn(codebook.shape).to(codebook.device))
            residuals = residuals - codebook[rvq_encode(residuals, codebook[None])[:, 0]]
        self.ema_count.fill_(len(latents) / self.config.codes)
        self.ema_sum.copy_(self.codec.codebooks * self.ema_count[..., None])

    def _rebalance(self) -> None:
        """AFE on each level in turn, over the pool of recent batches (equation 2)."""
        residuals = torch.cat(list(self.pool))
        for level, codebook in enumerate(self.codec.codebooks):
            codes = self._search(residuals, codebook[None])[:, 0]
            moved = afe_rebalance(
                residuals,
                codes,
                codebook,
                self.ema_count[level],
                self.ema_sum[level],
                low=self.config.afe_low,
                high=self.config.afe_high,
                seed=self.config.seed + self.steps + level,
            )
            if moved or self.team.size > 1:
                self.team.agree(codebook)
                codes = self._search(residuals, codebook[None])[:, 0]
            residuals -= F.embedding(codes, codebook)


def fit(
    codec: ShapeCodec, corpus: Corpus, config: TokenizerConfig, progress: bool, team: Team = ALONE
) -> Tensor:
    """Fit `codec` in place and return the summary codebook.

    The corpus is read once, a step per batch. The remaining steps, and at least the closing ones, draw
    from a uniform sample of it, so that its order leaves no mark.
    """
    device = codec.codebooks.device
    trainer = ShapeTrainer(codec, config, team)
    reservoir = Reservoir(RESERVOIR, PATCH + 2, config.seed, device)
    with tqdm(total=config.steps, desc="tokenizer", unit="step", disable=not progress) as bar:
        for patches in batches(corpus, config.batch):
            drift, volatility, shapes = normalise(patches.to(device))
            reservoir.add(torch.cat([shapes, summary.to_points(drift, volatility)], 1))
            trainer.step(shapes)
            bar.update()
        if reservoir.seen < config.codes:
            raise InputError(f"fitting {config.codes} codes needs as many patches; got {reservoir.seen}")
        closing = max(1, round(CLOSING_SHARE * config.steps))
        remaining = max(config.steps - trainer.steps, closing)
        bar.total = trainer.steps + remaining
        for left in range(remaining, 0, -1):
            trainer.step(reservoir.sample(config.batch)[:, :PATCH].contiguous(), min(1.0, left / closing))
            bar.update()
    points = reservoir.sample(SUMMARY_POINTS_PER_CODE * config.codes)[:, PATCH:]
    return summary.fit_codebook(points, config.codes, torch.Generator().manual_seed(config.seed))
