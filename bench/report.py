"""Regenerates the tables and the chart of docs/performance.md from the saved results."""

import argparse
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from bench import store
from bench.store import GPU, OURS, Row
from dualcast.files import atomic_path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_SLOT = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(rows: list[Row]) -> str:
    """A line for each peer of dualcast. Where dualcast is no contender, the contenders are the columns."""
    works = {row.work: [own for own in rows if own.work == row.work] for row in rows}
    if all(row.contender != OURS for row in rows):
        columns = list(dict.fromkeys(row.contender for row in rows))
        cells = {(row.work, row.contender): _joined([duration(row.seconds), _notes(row)]) for row in rows}
        return _markdown(["Work", *columns], ([w, *(cells.get((w, c), "") for c in columns)] for w in works))
    lines = []
    for work, group in works.items():
        ours = next((row for row in group if row.contender == OURS), None)
        start = [work, duration(ours.seconds) if ours else ""]
        for peer in [row for row in group if row is not ours] or [None]:
            shown = [row for row in (ours, peer) if row]
            against = [peer.contender, duration(peer.seconds)] if peer else ["", ""]
            ratio = f"{_figure(peer.ratio, 2 + (peer.ratio >= 1))} x" if peer and peer.ratio else ""
            lines.append(
                [*start, *against, ratio, _joined(map(_verdict, shown)), _joined(map(_notes, shown))]
            )
            start, ours = ["", ""], None
    return _markdown(["Work", OURS, "Peer", "Its time", "Speed-up", "Target", "Notes"], lines)


def tables(rows: list[Row]) -> dict[str, str]:
    return {row.table: table([own for own in rows if own.table == row.table]) for row in rows}


def update(page: Path, results: dict[str, list[Row]]) -> None:
    """Fill the page's tables from every GPU and the CPU that was timed last, and draw the chart beside it."""
    from bench.chart import draw

    gpus = {name: rows for name, rows in results.items() if rows[0].table == GPU}
    filled = {GPU: "\n\n".join(f"{_machine(name, rows)}\n\n{table(rows)}" for name, rows in gpus.items())}
    if cpus := [name for name in results if name not in gpus]:
        cpu = max(cpus, key=lambda name: max(row.date for row in results[name]))
        filled |= tables(results[cpu]) | {"machine": _machine(cpu, results[cpu])}
    text = page.read_text(encoding="utf-8")
    if missing := filled.keys() - {found[2] for found in _SLOT.finditer(text)}:
        raise ValueError(f"{page} needs the line <!-- table: {min(missing)} --> and, below it, <!-- end -->")
    if "forecasts" in filled:
        draw([row for row in results[cpu] if row.table == "forecasts"], page.with_suffix(".svg"))
    with atomic_path(page) as path:
        text = _SLOT.sub(lambda found: f"{found[1]}\n{filled.get(found[2], '')}\n\n{found[3]}", text)
        path.write_text(text, encoding="utf-8")


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{_figure(seconds * scale)} {unit}"


def _machine(hardware: str, rows: list[Row]) -> str:
    return f"Measured on {hardware}, on {_joined(sorted({row.date for row in rows}))}."


def _markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """Without the columns that are empty."""
    columns = (own for own in zip(header, ["---"] * len(header), *lines, strict=True) if any(own[2:]))
    return "\n".join(f"|{'|'.join(line)}|" for line in zip(*columns, strict=True))


def _verdict(row: Row) -> str:
    goal, met = row.goal, row.met
    if row.target:
        goal, met = (
            f"{_figure(float(row.target), 2)} x",
            None if row.ratio is None else row.ratio >= row.target,
        )
    return goal + {None: "", True: ": met", False: ": **missed**"}[met] if goal else ""


def _notes(row: Row) -> str:
    notes = [f"{_figure(value)} {name.replace('_', ' ')}".strip() for name, value in row.notes.items()]
    if row.contender == OURS:
        notes.append(f"{_figure(row.rate)} {row.unit}/s" if row.rate else "")
        notes.append(f"{row.share:.0%} of {row.limit}" if row.share else "")
    return _joined(notes)


def _joined(parts: Iterable[str]) -> str:
    return ", ".join(filter(None, parts))


def _figure(value: float | str, digits: int = 3) -> str:
    """A measurement to some significant digits. Counts and text stay as they are."""
    return f"{float(f'{value:.{digits}g}'):,.12g}" if isinstance(value, float) else str(value)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=store.RESULTS, help="folder of saved results")
    parser.add_argument("--add", type=Path, help="first merge in the results of this folder")
    parser.add_argument("--page", type=Path, default=PAGE, help="page to update")
    parser.add_argument("--print", action="store_true", help="print the tables and leave the page alone")
    options = parser.parse_args()
    try:
        for folder in filter(None, (options.add, options.results)):
            if not (results := store.load(folder)):
                raise ValueError(f"no results in {folder}; run `pytest bench` first")
            for hardware, rows in results.items() if folder is options.add else ():
                store.save(options.results, hardware, rows)
        if options.print:
            for hardware, rows in results.items():
                print(_machine(hardware, rows), *tables(rows).values(), sep="\n\n")
        else:
            update(options.page, results)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
