"""Rendering of tile diagrams as terminal text and as SVG."""

from collections.abc import Sequence
from html import escape
from itertools import accumulate

lazy from rich.text import Text

from xdsl_shard.layout.integers import are_static
from xdsl_shard.layout.layout import Layout
from xdsl_shard.report.tile_diagram import DiagramTrack, ShardTile, TileDiagram

MAX_TEXT_TRACKS = 4
MAX_SVG_TRACKS = 8

_COLORS = (
    *("#5b9cf0", "#f0a04b", "#5fc08b", "#e87f9f", "#a990e8", "#4fc4d0"),
    *("#d4c44a", "#c49a7c", "#93c954", "#dd8add", "#f08a70"),
)
"""The palette. Its length is prime, so devices at common strides get different colors."""

_CHARACTER_WIDTH = 7.3
"""The width in pixels of a character of the SVG's font."""


def escape_unprintable(text: str) -> str:
    """Escape characters that could control a terminal, or hide or reorder adjacent text."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _get_tile_color(tile: ShardTile) -> str | None:
    return (
        None
        if tile.color_index is None or tile.is_empty
        else _COLORS[tile.color_index % len(_COLORS)]
    )


def _format_tile_label(tile: ShardTile) -> str:
    return f"({tile.device_label})" if tile.is_empty else tile.device_label


def draw_text(diagram: TileDiagram) -> Text:
    widths = [
        max(3, len(track.label), *(len(_format_tile_label(tile)) for tile in column)) + 2
        for track, column in zip(diagram.columns, zip(*diagram.cells))
    ]
    vertical_border = "░" if diagram.has_column_halo else "│"

    def draw_separator(corners: str) -> Text:
        left, middle, right = "░░░" if diagram.has_row_halo or diagram.has_column_halo else corners
        lines = (("░" if diagram.has_row_halo else "─") * width for width in widths)
        return Text.assemble((left + middle.join(lines) + right, "dim"))

    lines: list[Text] = []
    if any(track.label for track in diagram.columns):
        labels = (track.label.center(width) for track, width in zip(diagram.columns, widths))
        lines.append(Text(" " + " ".join(labels), "italic"))
    for row_index, (track, row) in enumerate(zip(diagram.rows, diagram.cells)):
        line = Text.assemble((vertical_border, "dim"))
        for tile, width in zip(row, widths):
            color = _get_tile_color(tile)
            line.append(_format_tile_label(tile).center(width), color and f"#000000 on {color}")
            line.append(vertical_border, "dim")
        line.append(track.label and f" {track.label}", "italic")
        lines += [draw_separator("├┼┤" if row_index else "┌┬┐"), line]
    return Text("\n", no_wrap=True).join([*lines, draw_separator("└┴┘")])


def _compute_track_edges(
    tracks: Sequence[DiagramTrack], min_size: float, total_size: float
) -> list[float]:
    """Return the edge coordinates of `tracks`, sized by weight but at least `min_size` for text."""
    min_weight = min((track.weight for track in tracks if track.weight), default=1)
    scale = max(
        total_size / (sum(track.weight for track in tracks) or 1), min_size / max(min_weight, 2 / 3)
    )
    sizes = (20 if track.is_ellipsis else max(min_size, track.weight * scale) for track in tracks)
    return [round(edge, 1) for edge in accumulate(sizes, initial=0)]


def _draw_svg_text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:g}" y="{y + 4:g}" text-anchor="{anchor}">{escape(text)}</text>'


def _draw_svg_rect(left: float, top: float, right: float, bottom: float, style: str) -> str:
    size = f'width="{right - left:g}" height="{bottom - top:g}"'
    return f'<rect x="{left:g}" y="{top:g}" {size} rx="3" {style}/>'


def draw_svg(diagram: TileDiagram, description: str) -> str:
    """Return `diagram` as SVG. It inherits the text color, so it works on light and dark pages."""
    halo_x, halo_y = 5 * diagram.has_column_halo, 5 * diagram.has_row_halo
    max_label_length = max(len(_format_tile_label(tile)) for row in diagram.cells for tile in row)
    max_label_length = max(max_label_length, *(len(track.label) for track in diagram.columns))
    xs = _compute_track_edges(
        diagram.columns, _CHARACTER_WIDTH * max_label_length + 12 + 2 * halo_x, 104
    )
    ys = _compute_track_edges(diagram.rows, 22 + 2 * halo_y, 56)
    parts: list[str] = []
    for track, row, top, bottom in zip(diagram.rows, diagram.cells, ys, ys[1:]):
        for column, tile, left, right in zip(diagram.columns, row, xs, xs[1:]):
            if not (track.is_ellipsis or column.is_ellipsis):
                parts += _draw_svg_tile(
                    tile, (left + 1, top + 1, right - 1, bottom - 1), halo_x, halo_y
                )
            parts.append(
                _draw_svg_text((left + right) / 2, (top + bottom) / 2, _format_tile_label(tile))
            )
        if track.label:
            parts.append(_draw_svg_text(xs[-1] + 4, (top + bottom) / 2, track.label, "start"))
    headings = [
        _draw_svg_text((left + right) / 2, -9, track.label)
        for track, left, right in zip(diagram.columns, xs, xs[1:])
        if track.label
    ]
    header_height = 18 if headings else 0
    width = xs[-1] + 6 + _CHARACTER_WIDTH * max(len(track.label) for track in diagram.rows)
    size = f'width="{width:g}" height="{ys[-1] + header_height:g}"'
    return (
        f'<svg role="img" {size} viewBox="0 {-header_height} {width:g} {ys[-1] + header_height:g}" '
        'fill="currentColor" font-family="monospace" font-size="12">'
        f"<title>{escape(escape_unprintable(description))}</title>{''.join(parts + headings)}</svg>"
    )


def _draw_svg_tile(tile: ShardTile, edges: Sequence[float], halo_x: int, halo_y: int) -> list[str]:
    left, top, right, bottom = edges
    color = _get_tile_color(tile) or "#8b939e"
    outline = f'stroke="{color}" stroke-dasharray="3 2" fill="{color}"'
    solid = f'stroke="{color}" fill="{color}" fill-opacity=".4"'
    style = f'{outline} fill-opacity="0"' if tile.is_empty else solid
    core = _draw_svg_rect(left + halo_x, top + halo_y, right - halo_x, bottom - halo_y, style)
    halo = _draw_svg_rect(left, top, right, bottom, f'{outline} fill-opacity=".1"')
    return [halo, core] if halo_x or halo_y else [core]


def _format_caption(layout: Layout | None, caption: str) -> str:
    if caption or layout is None:
        return escape_unprintable(caption)
    shape, grid = (
        ["?" if not are_static(size) else str(size) for size in sizes]
        for sizes in (layout.shape, layout.grid.shape)
    )
    return escape_unprintable(
        f"Layout([{', '.join(shape)}], split {layout} over a {'x'.join(grid)} grid)"
    )


def render_layout_text(layout: Layout | None, caption: str = "") -> Text:
    drawing = (
        []
        if layout is None
        else ["\n", draw_text(TileDiagram.from_layout(layout, MAX_TEXT_TRACKS))]
    )
    return Text.assemble(_format_caption(layout, caption), *drawing)


def render_layout_html(layout: Layout | None, caption: str = "") -> str:
    drawing = (
        ""
        if layout is None
        else draw_svg(TileDiagram.from_layout(layout, MAX_SVG_TRACKS), str(layout))
    )
    return f"<div><p><code>{escape(_format_caption(layout, caption))}</code></p>{drawing}</div>"
