"""The rows of the tables that say where time and work go."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from fulgurite.analysis.costs import Cost
from fulgurite.explain.calls import Call
from fulgurite.explain.locations import format_bytes
from fulgurite.ir.errors import Location

Row = Sequence[str | tuple[Location, ...]]


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def format_flops(number: float) -> str:
    for unit, name in ((1e12, "TFLOP"), (1e9, "GFLOP"), (1e6, "MFLOP"), (1e3, "kFLOP")):
        if number >= unit:
            return f"{number / unit:.1f} {name}"
    return f"{number} FLOP"


def format_phases(seconds: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {format_seconds(each)}" for name, each in seconds.items())


def format_call(call: Call) -> str:
    cost = Cost(call.flops, bytes=call.bytes)
    figures = [format_bytes(cost.bytes), format_flops(cost.flops)]
    if call.seconds:
        figures += [format_seconds(call.seconds), *_rates(cost, call.seconds)]
    return f"{', '.join(figures)} in {', '.join(map(_module, call.modules))}"


def pass_rows(seconds: Mapping[str, float]) -> list[Row]:
    total = sum(seconds.values())
    return [(*_time(each, total), name) for name, each in Counter(seconds).most_common()]


def call_rows(calls: Sequence[Call]) -> list[Row]:
    """The calls of repeated layers share a row. The slowest come first, or else the largest."""
    groups = defaultdict[tuple[str, str, str], list[Call]](list)
    for call in calls:
        groups[call.name, call.direction, _pattern(call.modules[0])].append(call)
    rows = []
    for (name, direction, module), alike in groups.items():
        cost = Cost(sum(call.flops for call in alike), bytes=sum(call.bytes for call in alike))
        seconds, count = _total(alike), sum(call.runs or 1 for call in alike)
        places = tuple(dict.fromkeys(itertools.chain(*(call.places for call in alike))))
        others = {_pattern(path) for call in alike for path in call.modules} - {module}
        owner = _module(module) + (f" +{len(others)}" if others else "")
        rows.append((seconds, cost, (f"{count} x", name, direction, owner, places)))
    return _ranked(rows, _total(calls))


def module_rows(calls: Sequence[Call]) -> list[Row]:
    """Each module's own ops, without those of its children."""
    costs, seconds = defaultdict[str, Cost](Cost), defaultdict[str, float](float)
    for call in calls:
        for path, cost in call.costs.items():
            costs[_pattern(path)] += cost
            seconds[_pattern(path)] += call.seconds_of(path)
    rows = [(seconds[path], cost, (_module(path),)) for path, cost in costs.items()]
    return _ranked(rows, _total(calls))


def _ranked(rows: Iterable[tuple[float, Cost, Row]], total: float) -> list[Row]:
    def figures(seconds: float, cost: Cost) -> Row:
        amounts = format_bytes(cost.bytes), format_flops(cost.flops)
        return (*_time(seconds, total), *amounts, *_rates(cost, seconds)) if total else amounts

    ranked = sorted(rows, key=lambda row: (-row[0], -row[1].bytes))
    return [(*figures(seconds, cost), *rest) for seconds, cost, rest in ranked]


def _total(calls: Iterable[Call]) -> float:
    return sum(call.seconds or 0 for call in calls)


def _time(seconds: float, total: float) -> tuple[str, str]:
    return format_seconds(seconds), f"{seconds / total if total else 0:.0%}"


def _rates(cost: Cost, seconds: float) -> tuple[str, str]:
    if not seconds:
        return "-", "-"
    return f"{cost.bytes / seconds / 1e9:.1f} GB/s", f"{cost.flops / seconds / 1e9:.1f} GFLOP/s"


def _pattern(path: str) -> str:
    """`layers.*.fc`. The children of a `Sequential` may be unlike, so a last number stays."""
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", path)


def _module(path: str) -> str:
    return path or "<model>"
