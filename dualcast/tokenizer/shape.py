"""The shape codec: a patch encoder and decoder around residual codebooks."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dualcast.config import TokenizerConfig
from dualcast.grammar import PATCH, SHAPE_LEVELS
from dualcast.ops import rvq_encode
from dualcast.tokenizer.patches import renormalise


class Projection(nn.Module):
    """A linear map plus a small correction. It starts as the identity, where plain RVQ is already good."""

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.direct = nn.Parameter(torch.eye(inputs, outputs))
        self.up = nn.Linear(inputs, hidden)
        self.down = nn.Parameter(torch.zeros(hidden, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.direct + F.relu(self.up(x)) @ self.down


class ShapeCodec(nn.Module):
    codebooks: Tensor

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__()
        self.encoder = Projection(PATCH, config.hidden, config.latent)
        self.decoder = Projection(config.latent, config.hidden, PATCH)
        self.register_buffer("codebooks", torch.zeros(SHAPE_LEVELS, config.codes, config.latent))

    def codewords(self, codes: Tensor) -> Tensor:
        """The sum of the codewords of codes [..., level], as [..., latent]."""
        total = F.embedding(codes[..., 0], self.codebooks[0])
        for level in range(1, codes.shape[-1]):
            total += F.embedding(codes[..., level], self.codebooks[level])
        return total

    def encode(self, shapes: Tensor, candidates: int) -> Tensor:
        """Codes [N, level]. The nearest first codeword does not always leave the easiest residual.

        So the first codebook is dealt into `candidates` hands, the best of each hand is completed by the
        other levels, and the closest result is kept.
        """
        latents = self.encoder(shapes)
        if candidates == 1:
            return rvq_encode(latents, self.codebooks)
        first, rest = self.codebooks[0], self.codebooks[1:]
        hands = [rvq_encode(latents, first[None, i::candidates]) * candidates + i for i in range(candidates)]
        starts = torch.stack(hands, 1)
        residuals = latents[:, None] - self.codewords(starts)
        ends = rvq_encode(residuals.flatten(0, 1), rest).unflatten(0, residuals.shape[:2])
        for level, codebook in enumerate(rest):
            residuals -= F.embedding(ends[..., level], codebook)
        best = torch.linalg.vector_norm(residuals, dim=-1).argmin(1)
        return torch.cat([starts, ends], -1)[torch.arange(len(best), device=best.device), best]

    def decode(self, codes: Tensor) -> Tensor:
        return renormalise(self.decoder(self.codewords(codes)))


def rotate_to(latents: Tensor, quantised: Tensor) -> Tensor:
    """The rotation trick: equals `quantised`, with the gradient of a fixed rotation and scaling of `latents`.

    With unit vectors e and q, and r their normalised sum, the rotation is I - 2 r r' + 2 q e'.
    """
    return _Rotation.apply(latents, quantised)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, latents: Tensor, quantised: Tensor) -> Tensor:
        ctx.save_for_backward(latents, quantised)
        return quantised.clone()

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, grad: Tensor) -> tuple[Tensor, None]:
        latents, quantised = ctx.saved_tensors  # type: ignore[attr-defined]
        # A flat patch has a latent near zero, whose scale factor would swamp the batch's gradient.
        e_norm = latents.norm(dim=-1, keepdim=True).clamp_min(1e-6)
        q_norm = quantised.norm(dim=-1, keepdim=True).clamp_min(1e-6)
        e, q = latents / e_norm, quantised / q_norm
        r = F.normalize(e + q, dim=-1)
        rotated = grad - 2 * r * (r * grad).sum(-1, keepdim=True) + 2 * e * (q * grad).sum(-1, keepdim=True)
        return rotated * (q_norm / e_norm).clamp_max(10.0), None
