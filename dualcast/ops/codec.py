"""The tokenizer's arithmetic: patches to tokens, tokens to patches, and one step of fitting.

C++ does each in one call. The references run everywhere else, and on a GPU their searches go to Triton.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dualcast.errors import InputError
from dualcast.grammar import PATCH, SHAPE_LEVELS, TOKENS_PER_PATCH
from dualcast.ops.backends import buffer, check_finite, check_shapes, choose, dense, native, thread_count
from dualcast.ops.capture import Graph
from dualcast.ops.rvq import codebook_stats, rvq_encode, search_triton, stats_triton

MIN_VOLATILITY = 1e-6
MAX_DRIFT = 4.0
"""Largest drift per bar in units of volatility. Steady growth has no spread to divide by."""
VOLATILITY_WEIGHT = 2.0
"""Makes an error in log volatility comparable to one in the patch's standardised return."""
NOT_FINITE = "patches must be finite log returns; found NaN or infinity"

_REFERENCE_ROWS = {"cpu": 4096, "cuda": 262_144}
_MOST_NATIVE_CODES = 4096
"""C++ encodes with three tables of codes x codes bytes, which take 50 MB at this size."""


class ProjectionWeights(NamedTuple):
    """A linear map plus a small correction."""

    direct: Tensor
    up: Tensor
    bias: Tensor
    down: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return x @ self.direct + F.relu(F.linear(x, self.up, self.bias)) @ self.down


class CodecWeights(NamedTuple):
    """The two networks around the residual codebooks [level, code, latent]."""

    encoder: ProjectionWeights
    decoder: ProjectionWeights
    codebooks: Tensor

    def codewords(self, codes: Tensor) -> Tensor:
        """The sum of the codewords of codes [..., level], as [..., latent]."""
        total = F.embedding(codes[..., 0], self.codebooks[0])
        for level in range(1, codes.shape[-1]):
            total += F.embedding(codes[..., level], self.codebooks[level])
        return total

    def shapes(self, codes: Tensor) -> Tensor:
        """The shapes [..., PATCH] that codes [..., level] stand for."""
        return renormalise(self.decoder(self.codewords(codes)))


def normalise(patches: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Split float64 [N, PATCH] into drift [N], volatility [N] and a float32 shape [N, PATCH] (RevIN)."""
    drift = patches.mean(-1)
    centred = patches - drift[..., None]
    spread = torch.linalg.vector_norm(centred, dim=-1) / PATCH**0.5
    volatility = torch.maximum(spread, drift.abs() / MAX_DRIFT).clamp_min(MIN_VOLATILITY)
    return drift, volatility, (centred / spread.clamp_min(MIN_VOLATILITY)[..., None]).float()


def renormalise(shapes: Tensor) -> Tensor:
    """Restore zero mean and unit variance, so that a patch's return is its summary token's alone."""
    return F.layer_norm(shapes, (PATCH,), eps=1e-8)


def to_points(drift: Tensor, volatility: Tensor) -> Tensor:
    """The space of the summary codebook, [N, 2]: the patch's standardised return, and log volatility."""
    points = torch.stack([PATCH**0.5 * drift / volatility, VOLATILITY_WEIGHT * volatility.log()], -1)
    # A price that ends where it began has a return of 0 or 1e-17, depending on its level.
    return points.round(decimals=9).float()


def from_points(points: Tensor) -> tuple[Tensor, Tensor]:
    """Drift and volatility in float64."""
    volatility = (points[..., 1].double() / VOLATILITY_WEIGHT).exp()
    return points[..., 0] * volatility / PATCH**0.5, volatility


class PatchCodec:
    """Encodes and decodes with weights that no longer change, so that checks and set-up happen once.

    The nearest first codeword does not always leave the easiest residual. So the first codebook is dealt
    into `candidates` hands, the best of each hand is completed by the other levels, and the closest result
    is kept.
    """

    def __init__(self, weights: CodecWeights, summary_codebook: Tensor, candidates: int) -> None:
        _check_weights(weights, summary_codebook=(summary_codebook, "K2"))
        check_finite(weights=torch.cat([part.flatten() for part in _tensors(weights)]))
        check_finite(summary_codebook=summary_codebook)
        self._codes = len(summary_codebook)
        if self._codes < 4 or self._codes.bit_count() > 1 or not 1 <= candidates <= self._codes:
            raise InputError(f"codes must be a power of two from 4 up, and at least {candidates}")
        self.weights, self.summary_codebook, self.candidates = weights, summary_codebook, candidates
        self.device = summary_codebook.device

    def encode(self, patches: np.ndarray, *, backend: str | None = None) -> np.ndarray:
        """Log returns [..., PATCH] to tokens [..., 4]. In C++ a patch's tokens depend on it alone."""
        patches = np.asarray(patches)
        if patches.shape[-1:] != (PATCH,) or patches.dtype.kind not in "fiu":
            raise InputError(
                f"patches must be numbers of the shape [..., {PATCH}], not {list(patches.shape)}"
            )
        rows = np.require(patches.reshape(-1, PATCH), np.float64, ["C", "A", "E"])
        tokens = None
        if self._runs_natively(backend):
            tokens = self._native.encode(rows, thread_count())
        elif np.isfinite(rows).all():
            tokens = self._in_blocks(partial(self._encode, backend=backend), rows)
        if tokens is None:
            raise InputError(NOT_FINITE)
        return tokens.reshape(*patches.shape[:-1], TOKENS_PER_PATCH)

    def decode(self, tokens: np.ndarray, *, backend: str | None = None) -> np.ndarray:
        """Tokens [..., 4] to log returns [..., PATCH] in float64."""
        tokens = np.asarray(tokens)
        if tokens.shape[-1:] != (TOKENS_PER_PATCH,) or tokens.dtype.kind not in "iu":
            raise InputError(f"tokens must be integers of the shape [..., {TOKENS_PER_PATCH}]")
        rows = np.require(tokens.reshape(-1, TOKENS_PER_PATCH), np.int64, ["C", "A", "E"])
        patches = None
        if self._runs_natively(backend):
            patches = self._native.decode(rows, thread_count())
        elif ((rows >= 0) & (rows < self._codes)).all():
            patches = self._in_blocks(self._decode, rows)
        if patches is None:
            raise InputError(f"tokens must lie between 0 and {self._codes - 1}")
        return patches.reshape(*tokens.shape[:-1], PATCH)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_native"}

    def _runs_natively(self, backend: str | None) -> bool:
        return choose("codec", self.device, backend) == "cpp" and self._codes <= _MOST_NATIVE_CODES

    @cached_property
    def _native(self) -> Any:
        summary = (
            buffer(dense(self.summary_codebook)),
            buffer(torch.stack(from_points(self.summary_codebook), 1)),
        )
        scaling = MIN_VOLATILITY, MAX_DRIFT, VOLATILITY_WEIGHT
        return native().Codec(*_buffers(self.weights), *summary, self.candidates, *scaling)

    def _in_blocks(self, convert: Callable[[Tensor], Tensor], rows: np.ndarray) -> np.ndarray:
        size = _REFERENCE_ROWS[self.device.type]
        blocks = np.split(rows, range(size, len(rows), size))
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            return np.concatenate(
                [convert(torch.tensor(b, device=self.device)).cpu().numpy() for b in blocks]
            )

    def _encode(self, patches: Tensor, backend: str | None) -> Tensor:
        search, weights, width = partial(rvq_encode, backend=backend), self.weights, self.candidates
        drift, volatility, shapes = normalise(patches)
        regime = search(to_points(drift, volatility), self.summary_codebook[None])
        latents, first, rest = weights.encoder(shapes), weights.codebooks[0], weights.codebooks[1:]
        starts = torch.stack([search(latents, first[None, i::width]) * width + i for i in range(width)], 1)
        residuals = latents[:, None] - weights.codewords(starts)
        ends = search(residuals.flatten(0, 1), rest).unflatten(0, residuals.shape[:2])
        for level, codebook in enumerate(rest):
            residuals -= F.embedding(ends[..., level], codebook)
        best = torch.linalg.vector_norm(residuals, dim=-1).argmin(1)
        codes = torch.cat([starts, ends], -1)[torch.arange(len(best), device=best.device), best]
        return torch.cat([regime, codes], 1)

    def _decode(self, tokens: Tensor) -> Tensor:
        drift, volatility = (values[tokens[:, :1]] for values in from_points(self.summary_codebook))
        return torch.addcmul(drift, volatility, self.weights.shapes(tokens[:, 1:]))


class CodecFit:
    """Steps that fit `weights` in place: Adam for the networks, and moving averages for the codebooks.

    The loss is the mean squared error of the decoded shapes, plus `commitment` times that of the quantised
    latents, under the greedy search. `search` stands in for `rvq_encode`, so that GPUs can divide it. C++
    always searches by itself, and gives the same bits on any number of threads. On one GPU a step is a
    hundred tiny kernels, so it is replayed as a graph.
    """

    def __init__(
        self,
        weights: CodecWeights,
        commitment: float,
        *,
        search: Callable[[Tensor, Tensor], Tensor] | None = None,
        backend: str | None = None,
    ) -> None:
        _check_weights(weights)
        if not all(part.dtype == torch.float32 and part.is_contiguous() for part in _tensors(weights)):
            raise InputError("weights that are fitted in place must be contiguous float32")
        *self._parameters, codebooks = (part.detach() for part in _tensors(weights))
        self.weights, self._commitment = weights, commitment
        chosen = choose("codec", codebooks.device, backend)
        self._search = search or partial(rvq_encode, backend=backend)
        self._stats: Callable[..., tuple[Tensor, Tensor]] = partial(codebook_stats, backend=backend)
        self._graphs: dict[int, tuple[Graph, Tensor, Tensor]] | None = None
        if chosen == "triton" and codebooks.is_cuda and search is None:
            # The operators' checks would wait for the device.
            self._graphs, self._search, self._stats = {}, search_triton, stats_triton
        self.ema_count, self.ema_sum = codebooks.new_zeros(codebooks.shape[:2]), torch.zeros_like(codebooks)
        self.gradients = [torch.zeros_like(part) for part in self._parameters]
        self._native = None
        if chosen == "cpp":
            encoder, decoder, books = _buffers(weights)
            slopes = [buffer(part) for part in self.gradients]
            averages = [books, buffer(self.ema_count), buffer(self.ema_sum)]
            self._native = native().Fit([encoder, slopes[:4], decoder, slopes[4:]], averages, commitment)
        else:
            self._rate, self._weight = codebooks.new_zeros(()), codebooks.new_zeros(())
            for parameter, gradient in zip(self._parameters, self.gradients, strict=True):
                parameter.requires_grad_().grad = gradient
            self._optimiser = torch.optim.Adam(
                self._parameters, self._rate, fused=True, capturable=self._graphs is not None
            )

    def step(self, shapes: Tensor, learning_rate: float, weight: float) -> Tensor:
        """Learn from shapes [N, PATCH], which get `weight` in the averages. Returns their latents."""
        check_shapes({"P": PATCH}, ema_sum=(self.ema_sum, "LKD"), shapes=(shapes, "BP"))
        if self._native is None:
            self._rate.fill_(learning_rate)
            self._weight.fill_(weight)
            return (
                self._reference(dense(shapes)) if self._graphs is None else self._replay(self._graphs, shapes)
            )
        latents = self._native.step(buffer(shapes.float()), learning_rate, weight, thread_count())
        if latents is None:
            raise InputError("latents must be finite in float32")
        return torch.from_numpy(latents)

    def _replay(self, graphs: dict[int, tuple[Graph, Tensor, Tensor]], shapes: Tensor) -> Tensor:
        with torch.cuda.device_of(shapes):
            if len(shapes) in graphs:
                graph, given, latents = graphs[len(shapes)]
                given.copy_(shapes)
                graph.replay()
            else:
                latents = self._reference(given := dense(shapes).clone())
                graph = Graph(shapes.device, lambda: latents.copy_(self._reference(given)))
                graphs[len(shapes)] = graph, given, latents
        return latents.clone()

    def _reference(self, shapes: Tensor) -> Tensor:
        parameters, codebooks, weight = self._parameters, self.weights.codebooks, self._weight
        with torch.enable_grad():
            latents = ProjectionWeights(*parameters[:4])(shapes)
            codes = self._search(latents.detach(), codebooks)
            quantised = self.weights.codewords(codes)
            decoded = renormalise(ProjectionWeights(*parameters[4:])(rotate_to(latents, quantised)))
            loss = F.mse_loss(decoded, shapes) + self._commitment * F.mse_loss(latents, quantised)
        torch._foreach_copy_(self.gradients, torch.autograd.grad(loss, parameters))
        self._optimiser.step()

        counts, sums = self._stats(latents.detach(), codebooks, codes)
        used = self.ema_count.lerp_(counts, weight)[..., None]
        torch.where(used > 1e-12, self.ema_sum.lerp_(sums, weight) / used, codebooks, out=codebooks)
        return latents.detach()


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


def _check_weights(weights: CodecWeights, **others: tuple[Tensor, str]) -> None:
    axes = "PD", "HP", "H", "HD", "DP", "HD", "H", "HP", "LKD"
    names = [f"{side}.{part}" for side in ("encoder", "decoder") for part in ProjectionWeights._fields]
    tensors = dict(zip([*names, "codebooks"], zip(_tensors(weights), axes, strict=True), strict=True))
    check_shapes({"P": PATCH, "L": SHAPE_LEVELS, "2": 2}, **tensors, **others)


def _tensors(weights: CodecWeights) -> list[Tensor]:
    return [*weights.encoder, *weights.decoder, weights.codebooks]


def _buffers(weights: CodecWeights) -> tuple[list[np.ndarray], list[np.ndarray], np.ndarray]:
    *parts, codebooks = (buffer(part.float()) for part in _tensors(weights))
    return parts[:4], parts[4:], codebooks
