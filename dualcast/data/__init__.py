"""Price and news files, market calendars, and what is known when."""

from dualcast.data.clock import NewsIndex, known_news
from dualcast.data.histories import histories_at
from dualcast.data.news import as_news, read_news
from dualcast.data.output import chart_text, terminal_text, write_table
from dualcast.data.prices import as_prices, read_prices
from dualcast.data.schedule import future_timestamps, known_at
from dualcast.data.sources import files_in

__all__ = [
    "NewsIndex",
    "as_news",
    "as_prices",
    "chart_text",
    "files_in",
    "future_timestamps",
    "histories_at",
    "known_at",
    "known_news",
    "read_news",
    "read_prices",
    "terminal_text",
    "write_table",
]
