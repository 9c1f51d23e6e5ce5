"""Terminal reports. Every string passes through `_make_text`, so none is parsed as markup."""

import re
from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from xdsl_shard.report.data import ReportData
from xdsl_shard.report.drawing import MAX_TEXT_TRACKS, draw_text, escape_unprintable
from xdsl_shard.report.summary import LOAD_HEADINGS, ReportSummary, ValuePanel, summarize_report

_BAR_WIDTH = 8
_LEGEND = "  each tile names the devices that hold it"


def render_terminal_report(report: ReportData, width: int) -> Group:
    return Group(*_render_sections(summarize_report(report, MAX_TEXT_TRACKS), width))


def _make_text(text: str, style: str = "") -> Text:
    return Text(escape_unprintable(text), style, overflow="fold")


def _indent_content(content: RenderableType, depth: int = 2) -> Padding:
    return Padding(content, (0, 0, 0, depth), expand=False)


def _make_table(rows: Sequence[Sequence[RenderableType]], widths: Sequence[int] = ()) -> Table:
    table = Table.grid(padding=(0, 2))
    for index in range(len(rows[0])):
        table.add_column(overflow="fold", width=widths[index] if widths else None)
    for row in rows:
        table.add_row(*row)
    return table


def _render_sections(summary: ReportSummary, width: int) -> Iterator[RenderableType]:
    yield Text.assemble(_make_text(summary.title, "bold"), _make_text(_LEGEND, "dim"))
    yield from _render_value_panels(summary, width)
    yield Text()
    yield _make_text(summary.collectives_heading, "bold")
    for row in summary.collectives:
        description = f" over {row.axes}: {row.bytes}, {row.count}"
        locations = _make_text(row.location_summary and f"  {row.location_summary}", "dim")
        yield _indent_content(
            Text.assemble(_make_text(row.op, "bold cyan"), _make_text(description), locations)
        )
        yield _indent_content(_make_text(row.cause), 4)
    yield Text()
    yield _render_load_table(summary)
    yield Text()
    yield Text.assemble(_make_text("Estimated time  ", "bold"), _make_text(summary.time))
    yield _indent_content(_make_text(f"at {summary.rates}", "dim"))
    for heading, lines in summary.warnings.items():
        yield Text()
        yield _make_text(heading, "bold yellow")
        yield from (_indent_content(_make_text(line)) for line in lines)


def _make_panel_cells(panel: ValuePanel) -> list[list[Text]]:
    return [
        [
            _make_text(row.name),
            _make_text(row.type, "dim"),
            _make_text(row.split, "cyan"),
            _make_text(row.shard),
        ]
        for row in panel.rows
    ]


def _wrap_name(name: Text, width: int) -> Text:
    """Wrap `name` at dots to fit `width`, indenting the continuation lines."""
    lines = [""]
    for part in re.split(r"(?=\.[^.0-9])", name.plain):
        if lines[-1] and cell_len(lines[-1] + part) > width:
            lines.append("  ")
        lines[-1] += part
    return Text("\n".join(lines), overflow="fold")


def _render_value_panels(summary: ReportSummary, width: int) -> Iterator[RenderableType]:
    """Render each diagram with its values on the right, or below if `width` is too small."""
    panels = [panel for panels in summary.panels.values() for panel in panels]
    drawings = {x.diagram: draw_text(x.diagram) if x.diagram else Text() for x in panels}
    drawing_width = max((len(line) for x in drawings.values() for line in x.split()), default=0) + 2
    headings = [_make_text(heading, "dim") for heading in ("", "type", "split", "shard")]
    columns = zip(headings, *(row for panel in panels for row in _make_panel_cells(panel)))
    widths = [max(cell.cell_len for cell in column) for column in columns]
    other_columns_width = sum(widths[1:]) + 2 * len(widths)
    is_side_by_side = width - drawing_width - other_columns_width >= min(widths[0], 24)
    if is_side_by_side:
        widths[0] = min(widths[0], width - drawing_width - other_columns_width)
    for heading, panels in summary.panels.items():
        yield Text()
        title = _make_text(heading, "bold")
        if is_side_by_side:
            yield _make_table(
                [[title, *headings[1:]]], [drawing_width + 2 + widths[0], *widths[1:]]
            )
        else:
            yield title
        for panel in panels:
            drawing, rows = drawings[panel.diagram], _make_panel_cells(panel)
            if not is_side_by_side:
                yield _indent_content(drawing)
                yield from (_indent_content(Text("  ", overflow="fold").join(row)) for row in rows)
                continue
            rows = [[_wrap_name(name, widths[0]), *rest] for name, *rest in rows]
            extra_lines = len(drawing.split()) - sum(len(row[0].split()) for row in rows)
            gap = 1 if extra_lines <= 0 and panel is not panels[-1] else 0
            value_table = Padding(
                _make_table(rows, widths), (max(0, extra_lines + 1) // 2, 0, gap, 0)
            )
            yield _make_table(
                [[_indent_content(drawing), value_table]],
                [drawing_width, widths[0] + other_columns_width - 2],
            )


def _render_load_table(summary: ReportSummary) -> Table:
    rows = [
        [
            _make_text("Per device", "bold"),
            *(_make_text(heading, "dim") for heading in LOAD_HEADINGS),
        ]
    ]
    for load in summary.loads:
        cells = [_make_text(f"  {load.devices}")]
        for text, fraction in load.metrics:
            bar = ("━" * round(fraction * _BAR_WIDTH)).ljust(_BAR_WIDTH + 1)
            cells.append(Text.assemble((bar if len(summary.loads) > 1 else "", "cyan"), text))
        rows.append(cells)
    return _make_table(rows)
