"""Benchmark results as data: one JSON file per machine."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

from dualcast.bench.case import OURS
from dualcast.files import atomic_path

RESULTS = Path(__file__).parent / "results"
GPU = "gpu"
"""The one table of a GPU's rows."""


@dataclass
class Row:
    work: str
    contender: str
    seconds: float
    """The median over the rounds."""
    iqr: float
    rounds: int
    ratio: float | None = None
    """These seconds over dualcast's in the same run."""
    target: float | None = None
    rate: float | None = None
    unit: str | None = None
    share: float | None = None
    limit: str | None = None
    """The measured limit of which `share` is a fraction."""
    goal: str | None = None
    """A target that is no ratio."""
    met: bool | None = None
    notes: dict[str, float | str] = field(default_factory=dict)
    table: str = ""
    """Where on the page it stands."""
    date: str = ""
    versions: dict[str, str] = field(default_factory=dict)


def set_ratios(rows: list[Row]) -> None:
    """Compare each peer among the rows of one run with dualcast on the same work."""
    ours = {row.work: row.seconds for row in rows if row.contender == OURS}
    for row in rows:
        if row.contender != OURS and row.work in ours:
            row.ratio = row.seconds / ours[row.work]


def load(folder: Path) -> dict[str, list[Row]]:
    """Rows by hardware, that with the most first."""
    files = [json.loads(path.read_text(encoding="utf-8")) for path in sorted(folder.glob("*.json"))]
    files.sort(key=lambda saved: -len(saved["rows"]))
    return {saved["hardware"]: [Row(**row) for row in saved["rows"]] for saved in files}


def save(folder: Path, hardware: str, rows: list[Row]) -> None:
    """Replace the saved rows that have the same work and contender, and keep the others."""
    merged = {(row.work, row.contender): asdict(row) for row in load(folder).get(hardware, []) + rows}
    name = "-".join(re.findall(r"[a-z0-9]+", hardware.lower()))
    with atomic_path(folder / f"{name}.json") as path:
        path.write_text(json.dumps({"hardware": hardware, "rows": list(merged.values())}, indent=1) + "\n")
