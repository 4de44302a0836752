"""The text of each bar: which items bear on it, which are kept, and their summaries and embeddings.

Relevance is (0.25 + naming) x focus x substance, which docs/moe.md defines. It needs no list of company
names: a company's name is the word that its earlier items have in common.
"""

import hashlib
import logging
import re
import sqlite3
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sentencex import segment
from tqdm import tqdm

from dualcast.data import BarTimes, NewsIndex
from dualcast.data.calendar.schedule import all_stamps
from dualcast.data.clock import timeline_of
from dualcast.distributed import ForkSafeLock
from dualcast.errors import CheckpointError, InputError
from dualcast.files import cache_folder
from dualcast.forecaster import History
from dualcast.model.backbone import training_dtype
from dualcast.moe.config import MoeConfig, TextConfig

logger = logging.getLogger("dualcast")

_TEXTS_PER_WRITE = 512
MEMORY = 50
"""The series' earlier items from which its name is learned."""
_UNNAMED = 0.25
_FULL_SENTENCE = 12
_CHARACTERS_READ = 2000
JOINT = " | "
CASHTAG = re.compile(r"\$([A-Za-z][A-Za-z.-]{0,7})(?<![.-])")
_WORD = re.compile(r"[\u3400-\u9fff]|[^\W\d_\u3400-\u9fff]{2,}")
_TAG = re.compile(r"[$#@]\w[\w.-]*|https?://\S+")
COMMON = frozenset(
    re.findall(
        r"\w+",
        """about after ahead all amid an and are as at be been before best big but buy by can co companies
        company corp could did do does dow earnings for from had has have he her here his how if in inc into
        investor investors is it its just ltd market markets may more most nasdaq new news not now nyse of on
        one or our out over price reuters said says she should share shares so stock stocks street than that
        the their there these they this to today top update us wall was we week were what when which while who
        why will with would year you your""",
    )
)
"""Words that name no company: those of grammar, and of every financial headline."""


def sentences(text: str) -> list[str]:
    """A headline counts as one: readers join it to the body with a bar."""
    lines = text.encode(errors="replace").decode().splitlines()
    parts = (part for line in lines for part in " ".join(line.split()).split(JOINT))
    return [sentence for part in parts for sentence in map(str.strip, segment("en", part)) if sentence]


def words(text: str) -> list[str]:
    """Without numbers, tags and links. A Chinese character counts as a word."""
    return _WORD.findall(_TAG.sub(" ", text))


class _Item(NamedTuple):
    lead: str
    lead_names: frozenset[str]
    names: frozenset[str]
    cashtags: frozenset[str]
    substance: float


def relevance(item_id: str, texts: Sequence[str], tagged: Sequence[bool]) -> np.ndarray:
    """Score a series' items, given oldest first. A score depends on no later item.

    An item is `tagged` if it was filed under the series, and not under every series.
    """
    ticker = item_id.upper().partition(".")[0]
    # A ticker such as A or ON is also a word, so a short one needs a dollar sign, a bracket or a colon.
    lead_in = r"(?:[$(]|: ?)" if len(ticker) < 3 else r"(?<!\w)"
    symbol = re.compile(rf"(?:{lead_in}{re.escape(ticker)}|\${re.escape(ticker.lower())})(?!\w)")
    recent: deque[frozenset[str]] = deque()
    counts: Counter[str] = Counter()
    scores = np.empty(len(texts))
    for at, (text, own) in enumerate(zip(texts, tagged, strict=True)):
        item = _read(text[:_CHARACTERS_READ])
        in_lead, anywhere = (
            1.0
            if symbol.search(part)
            else max((counts[name] for name in names), default=0) / (len(recent) or 1)
            for part, names in ((item.lead, item.lead_names), (text, item.names))
        )
        others = sum(tag not in (ticker, item_id.upper()) for tag in item.cashtags)
        focus = (1.0 if own else 0.5) / (1 + others)
        scores[at] = (_UNNAMED + (in_lead + anywhere) / 2) * focus * item.substance
        if own:
            recent.append(item.names)
            counts.update(item.names)
            if len(recent) > MEMORY:
                counts.subtract(recent.popleft())
    return scores


@lru_cache(maxsize=65_536)
def _read(text: str) -> _Item:
    lead = next(iter(sentences(text)), "")
    plain = words(text)
    cashtags = frozenset(tag.upper() for tag in CASHTAG.findall(text))
    return _Item(lead, _names(words(lead)), _names(plain), cashtags, min(len(plain) / _FULL_SENTENCE, 1.0))


def _names(plain: list[str]) -> frozenset[str]:
    return frozenset(word.lower() for word in plain if not word.islower()) - COMMON


@lru_cache(maxsize=65_536)
def summarise(text: str, characters: int) -> str:
    """The best sentences that fit in `characters`, in their own order.

    A sentence scores the mean share of sentences in which its words occur, plus one over its position. If the
    best is too long it is cut, between words where it has any.
    """
    parts = list(dict.fromkeys(sentences(text)))
    if not parts:
        return ""
    topics = [{word.lower() for word in words(part)} - COMMON for part in parts]
    spread = Counter(word for topic in topics for word in topic)

    def score(at: int) -> float:
        return sum(spread[word] for word in topics[at]) / (len(parts) * max(len(topics[at]), 1)) + 1 / (
            1 + at
        )

    best, *others = sorted(range(len(parts)), key=score, reverse=True)
    if len(parts[best]) > characters:
        return parts[best][: characters + 1].rpartition(" ")[0] or parts[best][:characters]
    kept, room = [best], characters - len(parts[best])
    for at in others:
        if (needed := len(JOINT) + len(parts[at])) <= room:
            kept.append(at)
            room -= needed
    return JOINT.join(parts[at] for at in sorted(kept))


def select(news: NewsIndex, item_id: str, prices: BarTimes, config: MoeConfig) -> pd.DataFrame:
    """The kept items of one series in order of bar, with the added columns bar, fresh, relevance and summary.

    Bar 0 is the return from the first price to the second. An item belongs to the first bar whose forecast
    would know it, on the model's clock, and is fresh if it came after that bar ended. Later ones are dropped.
    """
    return _kept(*news.timeline(item_id, prices.known.tz), item_id, prices, config, all_known=False)


def _kept(
    items: pd.DataFrame,
    moments: np.ndarray,
    item_id: str,
    prices: BarTimes,
    model: MoeConfig,
    all_known: bool,
) -> pd.DataFrame:
    """With `all_known`, every later item belongs to the last bar."""
    edges, config = prices.as_of(model.as_of).to_numpy("M8[us]"), model.text
    bars = edges.searchsorted(moments, side="right") - 1
    if all_known:
        bars = np.minimum(bars, len(edges) - 2)
    first, stop = bars.searchsorted([0, len(edges) - 1])
    tagged = items["item_id"].notna().to_numpy()
    rows = np.concatenate([np.flatnonzero(tagged[:first])[-MEMORY:], np.arange(first, stop)])
    texts = items["text"].take(rows).tolist()
    scores = relevance(item_id, texts, tagged[rows].tolist())
    # An item with a plain date is known only after its day, but that day's price may well hold it.
    timed = (items["clock"].take(rows) != "date").to_numpy()
    fresh = timed & (moments[rows] >= prices.ends.to_numpy("M8[us]")[bars[rows] + 1])

    kept: dict[int, dict[str, int]] = {}
    # The fresh first, then the best, then the newer. Two items with one summary take one place.
    for at in np.lexsort((-rows, -scores, ~fresh, bars[rows])).tolist():
        if rows[at] >= first and scores[at] > 0:
            own = kept.setdefault(int(bars[rows[at]]), {})
            if len(own) < config.keep:
                own.setdefault(summarise(texts[at], config.summary_characters), at)
    chosen = np.array([at for own in kept.values() for at in own.values()], np.intp)
    summaries = pd.array([summary for own in kept.values() for summary in own], dtype="string")
    table = items.take(rows[chosen]).reset_index(drop=True)
    return table.assign(
        bar=bars[rows[chosen]], fresh=fresh[chosen], relevance=scores[chosen], summary=summaries
    )


def select_known(history: History, config: MoeConfig) -> pd.DataFrame | None:
    """The kept items of the returns that a model reads, or None if it has no news."""
    if not history.news_count:
        return None
    if not isinstance(history.timestamps, pd.DatetimeIndex):
        raise InputError("news can be matched only to prices that have dates")
    read = history.timestamps[-config.context - 1 :]
    prices = BarTimes(all_stamps(history), history.calendar, history.item_id, history.holidays, last=read)
    return _kept(*timeline_of(history, prices.known[0]), history.item_id, prices, config, all_known=True)


def cache_file() -> Path:
    return cache_folder() / "embeddings.sqlite"


class Cache:
    """Vectors by hash; it holds no text. If the file cannot be used, that is said once and work goes on."""

    def __init__(self, file: Path) -> None:
        self.file, self.usable = file, True

    def exchange(self, store: Mapping[bytes, bytes], fetch: Sequence[bytes]) -> dict[bytes, bytes]:
        """Save the vectors in `store`, and return those of `fetch` that are held."""
        if not self.usable:
            return {}
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.file, timeout=60)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")
                if store:
                    database.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", store.items())
                query = "SELECT key, vector FROM vectors WHERE key = ?"
                return dict(row for key in fetch for row in database.execute(query, (key,)))
        except (OSError, sqlite3.Error) as error:
            self.usable = False
            logger.warning("embeddings are not cached: %s: %s; set DUALCAST_CACHE", self.file, error)
            return {}


class Embedder:
    """The encoder is loaded, and if need be downloaded, only when a text is not in the cache."""

    def __init__(self, config: TextConfig, device: torch.device) -> None:
        self.config, self.device = config, device
        self._cache, self._lock = Cache(cache_file()), ForkSafeLock()

    def __call__(self, texts: Sequence[str], progress: bool = False) -> np.ndarray:
        """Unit vectors [text, width] in float16, which is also how they are cached."""
        keys = {
            text: hashlib.sha256(self._identity + text.encode(errors="replace")).digest() for text in texts
        }
        with self._lock:
            vectors = self._cache.exchange({}, list(keys.values())) if keys else {}
            missing = sorted((text for text, key in keys.items() if key not in vectors), key=len)
            bar = tqdm(None, "embedding", len(missing), False, unit="text", delay=2, disable=not progress)
            with bar:
                for start in range(0, len(missing), _TEXTS_PER_WRITE):
                    batch = missing[start : start + _TEXTS_PER_WRITE]
                    fresh = dict(zip(map(keys.__getitem__, batch), self._encode(batch), strict=True))
                    # Rounding varies with the batch, so a vector that another process stored first wins.
                    vectors |= fresh | self._cache.exchange(fresh, list(fresh))
                    bar.update(len(batch))
        joined = b"".join(vectors[keys[text]] for text in texts)
        return np.frombuffer(joined, "<f2").reshape(len(texts), self.config.width)

    def pinned(self) -> TextConfig:
        """The settings, naming the very weights that they load now: a Hub commit, or an absolute folder."""
        from huggingface_hub import try_to_load_from_cache

        config = self.config
        if Path(config.encoder).is_dir():
            return replace(config, encoder=str(Path(config.encoder).resolve()))
        if re.fullmatch("[0-9a-f]{40}", config.revision or ""):
            return config
        self._encode(["a"])  # This brings the Hub's cache up to date.
        file = try_to_load_from_cache(config.encoder, "config.json", revision=config.revision)
        return replace(config, revision=Path(file).parent.name) if isinstance(file, str) else config

    def _encode(self, texts: list[str]) -> list[bytes]:
        rows = self.encoder.encode(texts, convert_to_tensor=True, show_progress_bar=False)
        return [row.tobytes() for row in F.normalize(rows.float()).cpu().numpy().astype("<f2")]

    @cached_property
    def encoder(self) -> Any:
        from sentence_transformers import SentenceTransformer
        from transformers.utils.logging import set_tqdm_hook

        name = self.config.encoder
        usual = set_tqdm_hook(lambda bar, arguments, options: bar(*arguments, **options | {"disable": True}))
        try:
            encoder = SentenceTransformer(name, revision=self.config.revision, device=str(self.device))
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise CheckpointError(f"cannot load or download the text encoder {name}: {cause}") from error
        finally:
            set_tqdm_hook(usual)
        if (width := encoder.encode(["a"], show_progress_bar=False).shape[1]) != self.config.width:
            raise CheckpointError(
                f"the text encoder {name} has width {width}, and moe.text.width is {self.config.width}"
            )
        return encoder.to(training_dtype(self.device))

    @cached_property
    def _identity(self) -> bytes:
        """What names the encoder's weights: a Hub revision, or the files of a folder."""
        folder = Path(self.config.encoder)
        files = sorted(path for path in folder.rglob("*") if path.is_file()) if folder.is_dir() else []
        marks = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        name = self.config.encoder, self.config.revision, self.config.width, marks
        return hashlib.sha256(repr(name).encode()).digest()
