"""A backtest from start to finish."""

import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import fields
from pathlib import Path
from typing import Any

from dualcast import __version__
from dualcast.data import as_prices
from dualcast.distributed import ALONE, Team, is_launched, new_accelerator
from dualcast.errors import InputError
from dualcast.evaluate import provenance
from dualcast.evaluate.controls import WindowNews, bars_with_news, index_news
from dualcast.evaluate.inference import CONFIDENCE
from dualcast.evaluate.market import Market
from dualcast.evaluate.models import DEFAULT, REFERENCE, load_models
from dualcast.evaluate.portfolio import portfolios
from dualcast.evaluate.result import Backtest
from dualcast.evaluate.runner import Run, Runner
from dualcast.evaluate.scorecard import scorecard
from dualcast.evaluate.settings import Settings
from dualcast.evaluate.store import Store
from dualcast.evaluate.study import revised_windows, study_scores
from dualcast.evaluate.tables import sample_text
from dualcast.evaluate.windows import Windows, check_prices, origin_range, sample_windows
from dualcast.forecaster import Forecaster

RESUME_FILE = "resume.sqlite"

log = logging.getLogger("dualcast")


def backtest(
    prices: Any,
    models: str | Path | Forecaster | Iterable[str | Path | Forecaster] = DEFAULT,
    *,
    news: Any = None,
    output: str | os.PathLike[str] | None = None,
    device: str | None = None,
    **options: Any,
) -> Backtest:
    """Forecast from rolling origins with each model and the simple baselines, then score and trade.

    `prices` is anything that `as_prices` takes. `models` holds forecasters, or specs as `--model` takes
    them. `options` are the fields of `Settings`. With `output`, the results are written to that folder, and
    a run that was interrupted there resumes. Under `accelerate launch` every process must call this: they
    divide the forecasts, all get the result, and the first writes it.
    """
    names = [field.name for field in fields(Settings)]
    if unknown := options.keys() - names:
        raise InputError(f"backtest has no option {', '.join(sorted(unknown))}; it has {', '.join(names)}")
    settings = Settings(**options)
    market = Market.of(as_prices(prices), settings.end, settings.calendar)
    origins = origin_range(market, settings)
    index = None if news is None else index_news(news, market)
    eligible = None
    if settings.news_within is not None:
        if index is None:
            raise InputError("--news-within needs --news")
        eligible = bars_with_news(market, index, settings.news_within, settings.calendar)
    team = ALONE
    if is_launched():
        own_device = str(new_accelerator().device)
        device, team = own_device if device in (None, "cuda") else device, Team.current()

    specs = models if isinstance(models, Iterable) and not isinstance(models, str) else [models]
    forecasters = load_models(specs, settings.seed, device)
    if not settings.allow_in_sample:
        origins = provenance.unseen_origins(market, origins, forecasters)
    windows = sample_windows(market, origins, settings, eligible)
    check_prices(windows, max(model.context for model in forecasters.values()))
    protocol = _protocol(windows, settings, with_news=news is not None)
    log.info("%s", sample_text(protocol))

    known = None if index is None else WindowNews(windows, index, settings.calendar, settings.seed)
    if known is not None:
        known.warn_if_unused()
    folder = None if output is None or not team.leads else Path(output).expanduser()
    with closing(Store(None if folder is None else folder / RESUME_FILE)) as store:
        runner = Runner(windows, store, known, team)
        runs = {name: runner.run(name, model) for name, model in forecasters.items()}
        revisers = {name: m for name, m in forecasters.items() if known and getattr(m, "revises", False)}
        studies = {name: _study(runner, name, model, settings) for name, model in revisers.items()}
        result = _result(windows, settings, protocol, forecasters, runs, studies)
        team.first(lambda: None if folder is None else result.save(folder))
        # With no fingerprint, nothing shows that the next run's model is the same one.
        store.forget(
            *(name for name, about in result.scores["models"].items() if about["fingerprint"] is None)
        )
    return result


def _protocol(windows: Windows, settings: Settings, with_news: bool) -> dict[str, Any]:
    market, scored = windows.market, windows.scored
    return {
        "horizons": list(settings.horizons),
        "first_origin": market.when(windows.origin[0]),
        "last_origin": market.when(windows.origin[-1]),
        "last_target": market.when(windows.bars.max()),
        "windows": len(windows),
        "windows_scored": int(scored.sum()),
        "windows_available": windows.available,
        "dates": len(set(windows.origin)),
        "bars_between_origins": windows.stride,
        "series": len(set(windows.series)),
        "series_available": len(market.series),
        "series_traded": len(set(windows.series[windows.traded])),
        "min_history": settings.min_history,
        "news": with_news,
        "news_within": settings.news_within,
        "confidence": CONFIDENCE,
        "rebalance_bars": windows.rebalance,
        "bars_per_year": market.bars_per_year,
        "cost_bps": float(settings.cost),
        "risk_free_percent": float(settings.risk_free),
        "seed": settings.seed,
    }


def _result(
    windows: Windows,
    settings: Settings,
    protocol: dict[str, Any],
    models: Mapping[str, Forecaster],
    runs: Mapping[str, Run],
    studies: dict[str, Any],
) -> Backtest:
    forecasts = {name: run.quantiles for name, run in runs.items()}
    labels = {name: provenance.label(model, windows) for name, model in models.items()}
    table, equity = portfolios(windows, forecasts, settings)
    scores = {
        "version": __version__,
        "label": max(filter(None, labels.values()), key=provenance.LABELS.index, default=None),
        "protocol": protocol,
        "models": {
            name: {
                "label": labels[name],
                "context": int(model.context),
                "fingerprint": None if (mark := getattr(model, "fingerprint", None)) is None else str(mark),
                "ms_per_forecast": 1000 * runs[name].seconds,
            }
            for name, model in models.items()
        },
        "horizons": {str(h): scorecard(windows, forecasts, REFERENCE, h) for h in settings.horizons},
        "portfolios": table,
        "news": studies,
    }
    return Backtest(scores, equity, windows, forecasts)


def _study(runner: Runner, name: str, model: Any, settings: Settings) -> dict[str, Any]:
    variants = runner.study(name, model)
    return {
        "windows_revised": revised_windows(runner.windows, variants),
        "weights": model.weights,
        "horizons": {str(h): study_scores(runner.windows, variants, h) for h in settings.horizons},
    }
