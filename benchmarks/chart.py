"""Renders the speed-ups as a bar chart."""

from math import log2

_ORIGIN_X, _ROW_HEIGHT, _PIXELS_PER_DOUBLING = 290, 22, 70


def render_chart(ratios):
    """
    Return an SVG with one bar for each entry of `ratios`, on a log scale with its origin at 1.
    """

    def compute_x(ratio):
        return round(_ORIGIN_X + _PIXELS_PER_DOUBLING * log2(ratio), 1)

    height = _ROW_HEIGHT * (len(ratios) + 3)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 680 {height}"',
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="16" font-weight="bold">Speed-up over the faster of JAX and DTensor</text>',
    ]
    for tick in (0.5, 1, 2, 4, 8, 16, 32):
        colour = "#444" if tick == 1 else "#ddd"
        parts.append(
            f'<path d="M{compute_x(tick)} {_ROW_HEIGHT + 4}V{height - _ROW_HEIGHT}" '
            f'stroke="{colour}"/>'
        )
        parts.append(
            f'<text x="{compute_x(tick)}" y="{height - 6}" text-anchor="middle">{tick}x</text>'
        )
    for row, (name, ratio) in enumerate(ratios.items()):
        y, (start, stop) = _ROW_HEIGHT * (row + 1.5), sorted((compute_x(1), compute_x(ratio)))
        colour = "#2b6cb0" if ratio >= 1 else "#c53030"
        parts.append(f'<text x="10" y="{y + 12}">{name}</text>')
        parts.append(
            f'<rect x="{start}" y="{y}" width="{stop - start:.1f}" height="16" fill="{colour}"/>'
        )
        parts.append(f'<text x="{stop + 5}" y="{y + 12}">{ratio:.2f}x</text>')
    return "\n".join([*parts, "</svg>\n"])
