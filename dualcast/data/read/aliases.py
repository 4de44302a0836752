"""What vendors call each column. Within a role, an earlier group of names beats a later one."""

import re
from collections.abc import Iterable
from functools import lru_cache

ALIASES = {
    "time": (
        "timestamp timestamps datetime opentime tradetime publishedat publishedutc timepublished publishtime"
        " publisheddate published pubdate createdat localtime gmttime 发布时间 交易时间",
        "date ds tradedate tradingdate tradingday observationdate dtyyyymmdd"
        " datum fecha data 日期 交易日期 日付",
        "time day dt week month period unix t 时间",
    ),
    "time_of_day": ("time 时间 zeit uhrzeit",),
    "id": (
        "itemid uniqueid ticker tickers symbol symbols tscode stocksymbol stock stockcode related"
        " tickersentiment 股票代码 证券代码 代码",
        "code secid permno instrument asset pair series seriesid security",
        "id name company 名称 股票名称",
    ),
    "price": (
        "adjclose adjustedclose closeadj adjusted adjcloseprice",
        "close closelast closeprice closingprice last lastprice pxlast price schluss schlusskurs zuletzt"
        " dernier clôture cierre último zamkniecie 收盘 收盘价 終値",
        "target y c settle settlement nav value",
    ),
    "maybe_a_series": ("target nav value settle",),
    "range": ("open high low openprice highprice lowprice 开盘 开盘价 最高 最高价 最低 最低价",),
    "volume": ("volume vol tickvol 成交量",),
    "not_price": ("bid ask amount turnover change return returns preclose dividends stocksplits 成交额",),
    "headline": ("headline headlines title articletitle 标题 新闻标题",),
    "body": ("text summary description news tweet 摘要", "content body 内容 新闻内容"),
    "source": ("source publisher",),
    # Columns that give a layout away.
    "stamped_at_start": ("opentime",),
    "week_starts_on_sunday": ("change%",),
    "zero_when_suspended": ("收盘价",),
    "clock_runs_early": ("articletitle",),
}
_GROUPS = {role: [frozenset(group.split()) for group in groups] for role, groups in ALIASES.items()}

BINANCE_HEADER = (
    *("open_time", "open", "high", "low", "close", "volume", "close_time", "quote_volume", "count"),
    *("taker_buy_volume", "taker_buy_quote_volume", "ignore"),
)


@lru_cache(maxsize=2**14)
def key(name: str) -> str:
    """`Adj. Close (USD)`, `<ADJ_CLOSE>` and `5. adj close` are one name."""
    if len(name) <= 2 and name.isupper():
        return name  # C, T and Y are tickers; c, t and y are fields
    return re.sub(r"^\d\. |\(.*\)|\[.*\]|[^\w%]|_", "", name.strip().casefold())


def named(role: str, names: Iterable[str]) -> list[str]:
    """The names in the best group of a role that has any."""
    keyed = [(name, key(name)) for name in names]
    for group in _GROUPS[role]:
        if found := [name for name, short in keyed if short in group]:
            return found
    return []


def has_role(name: str, *roles: str) -> bool:
    return any(key(name) in group for role in roles for group in _GROUPS[role])
