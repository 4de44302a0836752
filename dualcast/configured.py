"""A DualCast with fixed settings, as backtests take it."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dualcast.forecaster import DELAYED, REMOVED, SHUFFLED, History, Provenance, check_levels
from dualcast.outlook import Outlook, Request, outlooks, wants_revision

if TYPE_CHECKING:
    from dualcast.pipeline.dualcast import DualCast


@dataclass(frozen=True)
class Configured:
    """It meets the Forecaster protocol, and the Reviser protocol if it `revises`."""

    model: DualCast
    name: str
    request: Request

    @property
    def context(self) -> int:
        return self.model.context

    @property
    def provenance(self) -> Provenance | None:
        return self.model.provenance

    @property
    def fingerprint(self) -> str:
        """Changes with anything that changes the forecasts."""
        model = self.model
        settings = model.checkpoint.digest(), model.sampler.decoder.runner.name, model.precision, self.request
        return hashlib.sha256(repr(settings).encode()).hexdigest()

    def predict(self, histories: Sequence[History], horizon: int, quantiles: Sequence[float]) -> np.ndarray:
        levels, model = check_levels(horizon, quantiles), self.model
        own = outlooks(model.sampler, model.slow, histories, self.request._replace(horizon=horizon))
        return np.reshape([outlook.summarise(levels)[0] for outlook in own], (-1, horizon, len(levels)))

    @property
    def revises(self) -> bool:
        return self.request.mode != "fast" and self.request.adapter is not None and not self.request.greedy

    @property
    def variants(self) -> list[str]:
        return ["fast", *["SFT"] * (self.request.adapter != "sft"), "slow", REMOVED, SHUFFLED, DELAYED]

    @property
    def weights(self) -> dict[str, dict[str, Any]]:
        return {stage: asdict(trained.blend) for stage, trained in self.model.checkpoint.adapters.items()}

    def study(
        self,
        histories: Sequence[History],
        controls: Mapping[str, Sequence[History]],
        horizon: int,
        quantiles: Sequence[float],
    ) -> dict[str, np.ndarray]:
        """Every variant starts from the same fast paths. With news removed, the slow path still runs."""
        levels, slow, request = check_levels(horizon, quantiles), self.model.slow, self.request
        fast = list(
            outlooks(self.model.sampler, slow, histories, request._replace(horizon=horizon, mode="fast"))
        )
        rows = [row for row, history in enumerate(histories) if wants_revision(slow, history, request.mode)]
        outsets = slow.reviser.outsets([histories[row].close for row in rows], request.seed)

        def tables(own: Sequence[Outlook]) -> np.ndarray:
            finals = np.array([outlook.summarise(np.array([*levels, 0.5]))[0] for outlook in own])
            for final, outlook in zip(finals, own, strict=True):
                if outlook.revised is not None:
                    final[:, -1] = outlook.sample.prices(outlook.revised.raw)
            return finals

        def variant(stage: str, seen: Sequence[History]) -> np.ndarray:
            own = list(fast)
            for row, revised in zip(
                rows, slow.revise([seen[row] for row in rows], outsets, stage, horizon), strict=True
            ):
                own[row] = replace(fast[row], revised=revised)
            return tables(own)

        assert request.adapter is not None
        results = {"fast": tables(fast)}
        if "SFT" in self.variants:
            results["SFT"] = variant("sft", histories)
        results["slow"] = variant(request.adapter, histories)
        return results | {
            name: variant(request.adapter, controls[name]) for name in (REMOVED, SHUFFLED, DELAYED)
        }
