"""The public report class and its output formats."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from io import StringIO

lazy from rich.console import Console, ConsoleOptions, RenderableType

from xdsl_shard.report.data import ReportData, ValueInfo
from xdsl_shard.report.html import render_html_fragment, render_html_page
lazy from xdsl_shard.report.terminal import render_terminal_report


class ExplainReport(ReportData):
    """The result of `explain`. It can be displayed with `print`, `rich.print` or a notebook."""

    def to_text(self, width: int = 10_000, colour: bool = False) -> str:
        """Return the report as text. The default `width` avoids wrapping, so it can be searched."""
        text = StringIO()
        color_system = "256" if colour else None
        Console(
            file=text,
            width=width,
            color_system=color_system,
            force_jupyter=False,
            legacy_windows=False,
        ).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def to_html(self) -> str:
        return render_html_page(self)

    def to_json(self) -> str:
        """Return the fields of `cost` and the other report data as one JSON object, ungrouped."""
        grid = self.grid
        fields = asdict(self.cost) | {
            "entry": self.entry,
            "grid": {"shape": grid.shape, "axis_names": grid.axis_names},
            "arguments": [_serialize_value(value) for value in self.arguments],
            "results": [_serialize_value(value) for value in self.results],
            "fallbacks": [asdict(fallback) for fallback in self.fallbacks],
            # JSON has no number for an infinite rate.
            "rates": json.loads(json.dumps(asdict(self.rates)), parse_constant=str),
        }
        return json.dumps(fields, indent=2)

    def __repr__(self) -> str:
        return self.to_text()

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        yield render_terminal_report(self, options.max_width)

    def _repr_html_(self) -> str:
        return render_html_fragment(self)


def _serialize_value(value: ValueInfo) -> dict[str, object]:
    return {
        "name": value.name,
        "element_type": value.element_type,
        "shape": value.shape,
        "layout": value.layout and str(value.layout),
        "split_axes": value.layout and value.layout.split_axes,
        "shard_sizes": value.shard_sizes,
    }
