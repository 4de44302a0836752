"""Fuzz the readers of prices, news and events. It needs atheris, and is not part of the tests.

    python -m bench.fuzz_readers WORK -max_total_time=1200

WORK keeps the corpus between runs. Any outcome but a sound frame or an InputError is a finding: its input is
saved in WORK/findings, once for each place that fails, and the run goes on.
"""

import logging
import sys
import traceback
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["dualcast.data.read", "dualcast.data.stamps"]):
    from dualcast.data import as_prices, read_events, read_news, read_prices

from dualcast.errors import InputError

SAMPLES = Path(__file__).parents[1] / "tests" / "data" / "samples"
OPTIONS = [
    *[{}] * 6,
    *({"date_order": order} for order in ("dmy", "ymd")),
    *({"order": order} for order in ("rows", "stamps")),
    {"timezone": "America/New_York", "stamped": "start"},
    {"decimal": ",", "duplicates": "last"},
    {"wide": True, "quotes": "text"},
    {"time_column": "", "id_column": ""},
    {"time_column": "1", "price_column": "2", "text_column": "2"},
]
WORDS = """date time timestamp ticker close open high low volume headline timing year month timezone amc
    "Adj Close" 2024-01-02 01/02/24 2024M06 Q1 W53 10:30 24:00 PM ET CST UTC+14 US/Eastern Juil März 年
    113 1,5 1.234 4,17M 1e999 inf -1 0 null 1719532800 20240628 45471 [] {} "data": "columns":
    2024-11-03T01:30"""


def check(path: Path, choice: int) -> None:
    read = (read_prices, read_news, read_prices, read_events)[choice % 4]
    try:
        frame = read(path, **OPTIONS[choice // 4 % len(OPTIONS)])
    except InputError:
        return
    assert frame["timestamp"].notna().all()
    if read is read_prices:
        assert frame["close"].notna().all() and not frame.duplicated(["item_id", "timestamp"]).any()
        assert as_prices(frame) is frame


def main(work: Path, flags: list[str]) -> None:
    corpus, findings = work / "corpus", work / "findings"
    for folder in (corpus, findings):
        folder.mkdir(parents=True, exist_ok=True)
    for sample in SAMPLES.iterdir():
        content = sample.read_bytes()
        short = content if sample.suffix == ".json" else b"".join(content.splitlines(keepends=True)[:12])
        (corpus / sample.name).write_bytes(bytes([sample.name.startswith(("news", "quotes"))]) + short)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in WORDS.split())
    (work / "words").write_text("".join(f'"{word}"\n' for word in escaped))
    logging.disable()
    warnings.simplefilter("error")

    def one_input(data: bytes) -> None:
        path = work / ("input.json" if data[1:2] in (b"{", b"[") else "input.csv")
        path.write_bytes(data[1:])
        try:
            check(path, sum(data[:1]))
        except Exception as error:
            place = [
                at for at in traceback.extract_tb(error.__traceback__) if "site-packages" not in at.filename
            ][-1]
            finding = findings / f"{Path(place.filename).stem}-{place.name}-{type(error).__name__}"
            if not finding.exists():
                finding.write_bytes(data)
                traceback.print_exc()

    arguments = [f"-dict={work / 'words'}", f"-artifact_prefix={findings}/", "-max_len=3000", "-timeout=60"]
    atheris.Setup([sys.argv[0], str(corpus), *arguments, *flags], one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
