"""Grouping and formatting of report data, shared by the terminal and HTML renderers."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from xdsl_shard.cost.estimate import Collective, Cost
from xdsl_shard.cost.rates import Rates
from xdsl_shard.layout import Grid
from xdsl_shard.report.data import ReportData, ValueInfo
from xdsl_shard.report.grouping import (
    format_pattern,
    format_ranges,
    group_by,
    partition_into_exact_patterns,
    strip_numbers,
)
from xdsl_shard.report.tile_diagram import TileDiagram
from xdsl_shard.report.units import format_bandwidth, format_bytes, format_flops, format_seconds

_MAX_LOAD_ROWS = 8
"""With more distinct per-device costs than this, only the minimum and maximum are listed."""

LOAD_HEADINGS = ("peak memory", "flops", "received")


@dataclass(frozen=True)
class ValueRow:
    name: str
    type: str
    split: str
    shard: str


@dataclass(frozen=True)
class ValuePanel:
    """A tile diagram and the values that it depicts. `diagram` is None in a per-device program."""

    diagram: TileDiagram | None
    rows: list[ValueRow]


@dataclass(frozen=True)
class CollectiveRow:
    op: str
    axes: str
    bytes: str
    count: str
    cause: str
    location_summary: str
    locations: list[str]


@dataclass(frozen=True)
class LoadRow:
    devices: str
    metrics: list[tuple[str, float]]
    """For each of `LOAD_HEADINGS`, the formatted value and its fraction of the maximum."""


@dataclass(frozen=True)
class ReportSummary:
    title: str
    panels: dict[str, list[ValuePanel]]
    """Panels keyed by section heading."""
    collectives_heading: str
    collectives: list[CollectiveRow]
    loads: list[LoadRow]
    time: str
    rates: str
    warnings: dict[str, list[str]]
    """Non-empty lists of messages, keyed by section heading."""


def summarize_report(report: ReportData, max_tracks: int) -> ReportSummary:
    grid, cost = report.grid, report.cost
    axes = ", ".join(f"{grid.get_axis_name(axis)}={size}" for axis, size in enumerate(grid.shape))
    sizes = axes if grid.axis_names else "x".join(map(str, grid.shape))
    values = {"Arguments": report.arguments, "Results": report.results}
    warnings = {
        "Replicated for want of a sharding rule": _merge_messages(
            f"{fallback.place}: every device runs all of it, "
            f"and receives up to {format_bytes(fallback.bytes)} for that"
            for fallback in report.fallbacks
        ),
        "Assumptions": _merge_messages(cost.assumptions),
    }
    return ReportSummary(
        f"@{report.entry} on "
        + (f"{grid.size} devices ({sizes})" if grid.size > 1 else "1 device"),
        {f"{name} ({len(x)})": _build_panels(x, max_tracks) for name, x in values.items() if x},
        f"Collectives ({len(cost.collectives) or 'none'})",
        [
            _build_collective_row(group, grid)
            for group in group_by(cost.collectives, _get_grouping_key).values()
        ],
        _build_load_rows(cost),
        format_seconds(cost.seconds) + " a call" + ("" if cost.exact else ", under assumptions"),
        _format_rates(report.rates),
        {heading: lines for heading, lines in warnings.items() if lines},
    )


def _build_panels(values: Sequence[ValueInfo], max_tracks: int) -> list[ValuePanel]:
    panels: dict[TileDiagram | None, list[ValueRow]] = {}
    groups = group_by(values, lambda x: (strip_numbers(x.name), x.element_type, x.shape, x.layout))
    for group in groups.values():
        value, layout = group[0], group[0].layout
        shape = ["?" if size is None else str(size) for size in value.shape]
        type_text = "x".join([*shape, value.element_type])
        split = "per device" if layout is None else str(layout) if layout.axes else "replicated"
        shard = (
            "x".join(map(_format_size_range, value.shard_sizes)) if layout and layout.axes else ""
        )
        rows = panels.setdefault(layout and TileDiagram.from_layout(layout, max_tracks), [])
        for names in partition_into_exact_patterns([member.name for member in group]):
            rows.append(ValueRow(format_pattern(names), type_text, split, shard))
    return [ValuePanel(tiles, rows) for tiles, rows in panels.items()]


def _format_size_range(sizes: tuple[int, int] | None) -> str:
    if sizes is None:
        return "?"
    return str(sizes[0]) if sizes[0] == sizes[1] else f"({sizes[0]}..{sizes[1]})"


def _get_grouping_key(collective: Collective) -> tuple[object, ...]:
    """Return a key that ignores numbers in annotation names, but not in ops or layouts."""
    reason, _, origins = collective.cause.partition(", following ")
    signature = collective.op, tuple(collective.axes), collective.bytes, collective.count
    return *signature, reason, strip_numbers(origins)


def _build_collective_row(group: Sequence[Collective], grid: Grid) -> CollectiveRow:
    first = group[0]
    locations = [member.location for member in group if member.location]
    return CollectiveRow(
        first.op,
        ", ".join(_format_axis_name(grid, axis) for axis in first.axes) or "none",
        format_bytes(first.bytes),
        _format_execution_count(first.count, len(group)),
        _strip_directory(format_pattern(member.cause for member in group), locations),
        _format_locations(locations),
        locations,
    )


def _format_execution_count(count: int | None, op_count: int) -> str:
    words = {None: "an unknown number of times", 0: "never", 1: "once"}
    text = words.get(count, f"{count} times")
    return text if op_count == 1 else f"{text} in each of {op_count} places"


def _format_axis_name(grid: Grid, axis: int) -> str:
    """Return the name of `axis`, which in a per-device program may not belong to `grid`."""
    return grid.axis_names[axis] if axis < len(grid.axis_names) else f"axis {axis}"


def _get_directory_prefix(location: str) -> str:
    return location[: max(location.rfind("/"), location.rfind("\\")) + 1]


def _strip_directory(cause: str, locations: Sequence[str]) -> str:
    return (
        cause.replace(f" at {_get_directory_prefix(locations[0])}", " at ") if locations else cause
    )


def _format_locations(locations: Sequence[str]) -> str:
    """Format `locations` compactly, as in `model.mlir:{12,40}`."""
    files = group_by(locations, lambda location: location.rpartition(":")[0])
    return ", ".join(
        format_pattern(x.removeprefix(_get_directory_prefix(x)) for x in xs)
        for xs in files.values()
    )


def _merge_messages(messages: Iterable[str]) -> list[str]:
    """Merge `messages` that differ only in their leading `file:line`."""
    locations_by_text: dict[str, list[str]] = {}
    for message in messages:
        match = re.match(r"(.*?:[0-9]+): (.*)", message, re.DOTALL)
        locations_by_text.setdefault(match[2] if match else message, []).extend(
            [match[1]] if match else []
        )
    return [
        f"{_format_locations(locations)}: {text}" if locations else text
        for text, locations in locations_by_text.items()
    ]


def _build_load_rows(cost: Cost) -> list[LoadRow]:
    columns = (cost.peak_bytes, cost.flops, cost.bytes_received)
    formatters: tuple[Callable[[float], str], ...] = (format_bytes, format_flops, format_bytes)
    maxima = tuple(map(max, columns))
    loads = list(zip(*columns))
    devices_by_load = group_by(range(len(loads)), loads.__getitem__)

    def build_row(name: str, load: Sequence[int], suffixes: Sequence[str] = ("",) * 3) -> LoadRow:
        parts = zip(formatters, load, maxima, suffixes)
        return LoadRow(
            name,
            [(formatter(n) + note, n / (maximum or 1)) for formatter, n, maximum, note in parts],
        )

    if len(devices_by_load) == 1:
        return [build_row("each", maxima)]
    if len(devices_by_load) <= _MAX_LOAD_ROWS:
        return [
            build_row(_format_devices(devices), load) for load, devices in devices_by_load.items()
        ]
    return [
        build_row(name, load, [f" on device {column.index(n)}" for column, n in zip(columns, load)])
        for name, load in (("least", tuple(map(min, columns))), ("most", maxima))
    ]


def _format_devices(devices: Sequence[int]) -> str:
    text = format_ranges(devices)
    return f"{text} ({len(devices)} devices)" if "…" in text else text


def _format_rates(rates: Rates) -> str:
    def format_link(bandwidth: float | None, latency: float | None) -> str:
        parts = [] if bandwidth is None else [format_bandwidth(bandwidth)]
        return " and ".join(
            parts + ([] if latency is None else [f"{format_seconds(latency)} latency"])
        )

    parts = [
        f"{format_flops(rates.flops_per_second)}/s",
        f"memory {format_bandwidth(rates.memory_bytes_per_second)}",
        f"{format_seconds(rates.op_seconds)} an op",
        f"links {format_link(rates.bytes_per_second, rates.latency_seconds)}",
    ]
    for axis, axis_link in rates.axes.items():
        if text := format_link(axis_link.bytes_per_second, axis_link.latency_seconds):
            parts.append(f"axis {axis} {text}")
    return ", ".join(parts)
