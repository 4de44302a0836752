"""The cases of the networks' operators: the heads, a small layer, and the decoder's layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dualcast import ops
from dualcast.bench.case import OURS, REFERENCE, Case, on_both, within
from dualcast.errors import InputError
from dualcast.grammar import TOKENS_PER_PATCH as KINDS
from dualcast.ops.backends import choose
from dualcast.ops.decoder import SEGMENT, Layer, Weights, run_layers
from dualcast.ops.decoder_int8 import ROTATION, Int8Layers, pack
from dualcast.ops.dense import Dense

EAGER = "torch on the subset"


def _weight(like: Tensor, *shape: int) -> Tensor:
    """It keeps the size of its inputs."""
    return torch.randn(shape).div_(shape[-1] ** 0.5).to(like)


def _rounding(like: Tensor) -> float:
    return 1e-5 if like.dtype == torch.float32 else 2e-2


def head_loss(like: Tensor, rows: int, width: int, codes: int, words: int) -> Case:
    """With its gradients. `words` is the text vocabulary that a plain language model would score too."""
    hidden, bias = torch.randn(rows, width).to(like), torch.randn(KINDS, codes).to(like)
    weight = _weight(like, KINDS, codes, width)
    leaves = [own.requires_grad_() for own in (hidden, weight, bias)]
    types, targets = torch.arange(rows).to(like.device) % KINDS, torch.randint(codes, (rows,)).to(like.device)
    text_rows = _weight(like, words, width)

    def on_the_subset() -> Tensor:
        """torch's best case: it is told that the types take turns, so one batched product serves them all."""
        by_type = hidden.unflatten(0, (-1, KINDS)).transpose(0, 1)
        logits = torch.baddbmm(bias[:, None], by_type, weight.mT).flatten(0, 1).float()
        nats = F.cross_entropy(logits, targets.view(-1, KINDS).T.flatten(), reduction="none")
        return nats.view(KINDS, -1).T.flatten()

    def on_every_token() -> Tensor:
        """Logits for the frozen text tokens too, as a resized language model gives them, and then a mask."""
        financial = F.linear(hidden, weight.flatten(0, 1), bias.flatten())
        logits = torch.cat([financial, F.linear(hidden, text_rows)], 1).float()
        token_types = torch.arange(logits.shape[1], device=logits.device) // codes
        logits = logits.masked_fill_(token_types != types[:, None], -torch.inf)
        return F.cross_entropy(logits, types * codes + targets, reduction="none")

    def step(loss: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        nats = loss()
        return nats, *torch.autograd.grad(nats.sum(), leaves)

    losses = on_both(ops.head_loss, *leaves, types, targets) | {"torch, full vocabulary": on_every_token}
    if not rows % KINDS:
        losses[EAGER] = on_the_subset
    return Case({name: partial(step, loss) for name, loss in losses.items()}, within(_rounding(like)))


def head_sample(like: Tensor, rows: int, width: int, codes: int) -> Case:
    given = torch.randn(rows, width).to(like), _weight(like, codes, width), torch.randn(codes).to(like)
    uniforms = torch.rand(rows).to(like.device)

    def eager() -> tuple[Tensor, Tensor]:
        probs = F.linear(*given).softmax(1, dtype=torch.float32)
        tokens = torch.searchsorted(probs.cumsum(1), uniforms[:, None], right=True)
        return tokens[:, 0].clamp_(max=codes - 1), probs

    def agree(ours: tuple[Tensor, Tensor], theirs: tuple[Tensor, Tensor]) -> bool:
        """Rounding moves a draw to a neighbouring token now and then, but never far in probability."""
        upper, slack = theirs[1].double().cumsum(1), _rounding(like)
        low, high = (own.take_along_dim(ours[0][:, None], 1)[:, 0] for own in (upper - theirs[1], upper))
        fits = ((low - slack <= uniforms) & (uniforms <= high + slack)).all()
        return bool(fits) and torch.allclose(ours[1], theirs[1], rtol=min(10 * slack, 5e-2), atol=0)

    return Case(on_both(ops.head_sample, *given, uniforms) | {EAGER: eager}, agree)


def text_nats(like: Tensor, rows: int, width: int, words: int) -> Case:
    hidden, weight = torch.randn(rows, width).to(like), _weight(like, words, width)
    bias, targets = torch.randn(words).to(like.device), torch.randint(words, (rows,)).to(like.device)
    wide = weight.float()
    contenders: dict[str, Any] = {
        OURS: partial(ops.text_nats, hidden, weight, bias, targets),
        "torch in float32": lambda: F.cross_entropy(
            F.linear(hidden.float(), wide, bias), targets, reduction="none"
        ),
    }
    return Case(contenders, within(_rounding(like)))


def dense(like: Tensor, rows: int, width: int, codes: int) -> Case:
    inputs, layer = (
        torch.randn(rows, width),
        Dense(_weight(like, codes, width), torch.randn(codes), softmax=True),
    )
    return Case({OURS: partial(layer, inputs.numpy()), REFERENCE: partial(layer, inputs)}, within(1e-5))


def decoder(
    like: Tensor,
    rows: int,
    context: int,
    layers: int,
    width: int,
    mlp: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
) -> Case:
    """One step of `rows` trajectories that share a prompt of `context` tokens. On a CPU, ours is in int8."""
    backend = choose("decoder", like.device)
    if heads % kv_heads or any(size % ROTATION for size in (width, mlp, head_dim)):
        raise InputError(f"heads must be a multiple of kv-heads, and width, mlp and head-dim of {ROTATION}")

    def layer() -> Layer:
        gain, depth = torch.ones(width).to(like), (2 * layers) ** 0.5
        qkv, out = (
            _weight(like, (heads + 2 * kv_heads) * head_dim, width),
            _weight(like, width, heads * head_dim),
        )
        return Layer(
            gain,
            qkv,
            None,
            None,
            out / depth,
            gain,
            _weight(like, 2 * mlp, width),
            _weight(like, width, mlp) / depth,
        )

    angles = (torch.arange(context + 1)[:, None] / 1e4 ** torch.arange(0, 1, 2 / head_dim)).repeat(1, 2)
    rotations = angles.cos().to(like.device), angles.sin().to(like.device)
    weights = Weights(
        [layer() for _ in range(layers)], torch.ones(width).to(like), *rotations, kv_heads, 1e-5
    )
    first = context + -context % SEGMENT
    prompt, step = (
        (
            torch.randn(len(places), width).to(like.device),
            torch.tensor(places, dtype=torch.int32).to(like.device),
        )
        for places in (
            [(0, 0, 0, at) for at in range(context)],
            [(0, context, first + SEGMENT * at, 0) for at in range(rows)],
        )
    )

    def after_the_prompt(backend: str) -> Callable[[], Any]:
        cells = first + SEGMENT * rows
        if backend == "cpp":
            packed = _in_int8(weights)
            cache = packed.new_cache(cells)
            packed(prompt[0].numpy(), prompt[1].numpy(), cache)
            return partial(packed.__call__, step[0].numpy(), step[1].numpy(), cache)
        run = partial(run_layers, weights=weights, cache=like.new_zeros(weights.cache_shape(cells)))
        if backend == "triton":
            from dualcast.ops import decoder_triton

            run = partial(decoder_triton.run_layers, **run.keywords, wanted=None, prompts=False)
        run(*prompt)
        return partial(run, *step)

    contenders = {OURS: after_the_prompt(backend), REFERENCE: after_the_prompt("torch")}
    return Case(contenders, within(1e-4 if backend != "cpp" and like.dtype == torch.float32 else 5e-2))


def _in_int8(weights: Weights) -> Int8Layers:
    def each(name: str) -> list[np.ndarray]:
        return [getattr(layer, name).float().numpy() for layer in weights.layers]

    parts: dict[str, Any] = {
        "query_norm": None,
        "key_norm": None,
        "final_norm": weights.final_norm.float().numpy(),
    }
    parts |= {name: pack([[own] for own in each(name)]) for name in ("qkv", "out", "gate_up", "down")}
    parts |= {name: np.stack(each(name)) for name in ("attention_norm", "mlp_norm")}
    parts |= {"cos": weights.cos.numpy(), "sin": weights.sin.numpy()}
    return Int8Layers(**parts, kv_heads=weights.kv_heads, epsilon=weights.epsilon)
