"""Self-contained HTML reports without scripts. `_render_text_element` escapes every string."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape

from xdsl_shard.report.data import ReportData
from xdsl_shard.report.drawing import MAX_SVG_TRACKS, draw_svg, escape_unprintable
from xdsl_shard.report.summary import (
    LOAD_HEADINGS,
    CollectiveRow,
    LoadRow,
    ReportSummary,
    ValuePanel,
    summarize_report,
)

_PAGE_STYLE = """
:root { color-scheme: light dark; background: #fff; color: #1f2328 }
@media (prefers-color-scheme: dark) { :root { background: #15181d; color: #e3e7ec } }
body { max-width: 68rem; margin: 0 auto; padding: 1rem }
"""

# Colors are inherited or translucent, so that they adapt to a notebook's theme.
_STYLE = """
.xdsl-shard { font: 14px/1.45 system-ui, sans-serif; overflow-wrap: anywhere;
  container-type: inline-size;
  h1 { font-size: 1.5em; margin: .4em 0 }
  h2 { font-size: 1.15em; margin: 1.5em 0 .4em }
  p, ul { margin: .3em 0 }
  code, .values td { font: 13px/1.45 ui-monospace, monospace }
  small, th, summary { font-size: 13px; font-weight: normal; opacity: .75 }
  table { width: 100%; border-collapse: collapse; table-layout: fixed }
  th, td { padding: 2px 12px 2px 0; text-align: left; vertical-align: top }
  svg { max-width: 100%; height: auto }
  summary { cursor: pointer }
  .panel, .collective { padding: .6em 0; border-top: 1px solid #8884; display: grid;
    gap: .3em 1.2em; align-items: center }
  .panel { grid-template-columns: fit-content(40%) minmax(0, 1fr) }
  .panel > div { min-width: 10em }
  .values th:first-child { width: 45% }
  .values th:last-child { width: 20% }
  .collective { grid-template-columns: 20em minmax(0, 1fr); align-items: start }
  tr:nth-child(2):last-child .bar { display: none }
  .bar { height: 5px; margin-bottom: 4px; border-radius: 2px; background: #5b9cf0 }
  .warning { border-left: 4px solid #f0a04b; background: #f0a04b1c; padding: .1em 1em .5em;
    margin-top: 1.5em }
  .warning h2 { margin-top: .6em }
  @container (max-width: 48em) {
    .panel, .collective { grid-template-columns: minmax(0, 1fr) }
    .values tr { display: flex; flex-wrap: wrap }
    .values td:first-child { width: 100%; font-weight: bold; padding-top: .4em }
    .values th { display: none }
    .values td:last-child:not(:empty)::before { content: "shard "; opacity: .75 }
  }
}
"""

_LEGEND = (
    "Each tile is a shard, and names the devices that hold it; +7 stands for seven more. "
    "Numbers at the edge are the sizes of uneven shards. "
    "A tile in parentheses is empty, and a dashed border around a full one is a halo."
)


def render_html_page(report: ReportData) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        f"{_render_text_element('title', f'@{report.entry}: xdsl-shard explain')}\n"
        f"<style>{_PAGE_STYLE}</style></head>\n<body>{render_html_fragment(report)}</body></html>\n"
    )


def render_html_fragment(report: ReportData) -> str:
    """Render `report` for a notebook cell, with styles scoped to the fragment."""
    sections = _render_sections(summarize_report(report, MAX_SVG_TRACKS))
    return f"<style>{_STYLE}</style>\n{_render_container('div', sections, 'xdsl-shard')}"


def _render_text_element(tag: str, text: str) -> str:
    return f"<{tag}>{escape(escape_unprintable(text))}</{tag}>"


def _render_container(tag: str, children: Iterable[str], css_class: str = "") -> str:
    start_tag = f'<{tag} class="{css_class}">' if css_class else f"<{tag}>"
    return f"{start_tag}{''.join(children)}</{tag}>\n"


def _render_row(tag: str, cells: Sequence[str]) -> str:
    return _render_container("tr", (_render_text_element(tag, cell) for cell in cells))


def _render_sections(summary: ReportSummary) -> Iterator[str]:
    yield _render_text_element("h1", summary.title)
    yield _render_container("p", ["Estimated time: ", _render_text_element("strong", summary.time)])
    yield _render_container("p", [_render_text_element("small", f"At {summary.rates}.")])
    for heading, lines in summary.warnings.items():
        items = _render_container("ul", (_render_text_element("li", line) for line in lines))
        yield _render_container("div", [_render_text_element("h2", heading), items], "warning")
    yield _render_text_element("h2", "Per device")
    yield _render_container(
        "table",
        [_render_row("th", ("devices", *LOAD_HEADINGS)), *map(_render_load_row, summary.loads)],
    )
    yield _render_text_element("h2", summary.collectives_heading)
    yield from map(_render_collective, summary.collectives)
    for heading, panels in summary.panels.items():
        yield _render_text_element("h2", heading)
        yield from map(_render_panel, panels)
    yield _render_container("p", [_render_text_element("small", _LEGEND)])


def _render_load_row(load: LoadRow) -> str:
    cells = (
        _render_container(
            "td",
            [
                _render_text_element("div", text),
                f'<div class="bar" style="width:{fraction:.0%}"></div>',
            ],
        )
        for text, fraction in load.metrics
    )
    return _render_container("tr", [_render_text_element("td", load.devices), *cells])


def _render_collective(row: CollectiveRow) -> str:
    description = [
        _render_container(
            "div",
            [
                _render_text_element("strong", row.op),
                _render_text_element("span", f" over {row.axes}"),
            ],
        ),
        _render_text_element("div", f"{row.bytes}, {row.count}"),
    ]
    lines = (_render_text_element("li", location) for location in row.locations)
    location_list = _render_container(
        "details",
        [_render_text_element("summary", row.location_summary), _render_container("ul", lines)],
    )
    cause = [_render_text_element("div", row.cause), location_list if row.locations else ""]
    return _render_container(
        "div",
        [_render_container("div", description), _render_container("div", cause)],
        "collective",
    )


def _render_panel(panel: ValuePanel) -> str:
    splits = ", ".join(dict.fromkeys(row.split for row in panel.rows))
    drawing = "" if panel.diagram is None else draw_svg(panel.diagram, splits)
    rows = (_render_row("td", (row.name, row.type, row.split, row.shard)) for row in panel.rows)
    table = _render_container(
        "table", [_render_row("th", ("name", "type", "split", "shard")), *rows], "values"
    )
    return _render_container("div", [_render_container("div", [drawing]), table], "panel")
