"""Where the time goes, op by op, on the CPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from omni_cpp._native import runtime


class Record(NamedTuple):
    op: str
    shape: str  # of a product: rows, inputs, outputs
    start: float
    seconds: float
    operations: float


@contextmanager
def recording() -> Iterator[list[Record]]:
    """Gives a list which, once the block ends, has every op that ran in it."""
    records: list[Record] = []
    runtime.start_profiler()
    try:
        yield records
    finally:
        records += map(Record._make, runtime.stop_profiler())


def totals(records: list[Record]) -> list[dict[str, Any]]:
    """One row for each op and shape, the costliest first."""
    groups = defaultdict(list)
    for record in records:
        groups[f"{record.op} {record.shape}".strip()].append(record)
    rows: list[dict[str, Any]] = []
    for name, group in groups.items():
        seconds, operations = (
            sum(each.seconds for each in group),
            sum(each.operations for each in group),
        )
        rate = operations / seconds / 1e9 if seconds else 0
        rows.append(
            {
                "op": name,
                "calls": len(group),
                "ms": round(1000 * seconds, 3),
                "gop_per_s": round(rate, 1),
            }
        )
    return sorted(rows, key=lambda row: -row["ms"])


def trace(records: list[Record]) -> dict[str, Any]:
    """In Chrome's trace event format, which Perfetto opens."""
    events = [
        {
            "name": record.op,
            "ph": "X",
            "ts": 1e6 * (record.start - records[0].start),
            "dur": 1e6 * record.seconds,
            "pid": 1,
            "tid": 1,
            "args": {"shape": record.shape},
        }
        for record in records
    ]
    return {"traceEvents": events}
