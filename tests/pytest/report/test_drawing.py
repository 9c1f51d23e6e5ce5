import random
from xml.etree import ElementTree

import numpy as np
import pytest

from xdsl_shard.api.sharded_array import ShardedArray
from xdsl_shard.layout import REPLICATED, Grid, Layout, Span
from xdsl_shard.layout.boxes import get_box_volume
from xdsl_shard.layout.integers import make_symbol
from xdsl_shard.report.drawing import MAX_SVG_TRACKS, draw_svg, draw_text
from xdsl_shard.report.tile_diagram import TileDiagram

GRID = Grid((2, 3), "g", ("dp", "tp"))


def draw_lines(layout):
    return [
        line.rstrip() for line in draw_text(TileDiagram.from_layout(layout, 4)).plain.splitlines()
    ]


def test_uneven_rows_and_columns_are_labeled_with_sizes():
    assert draw_lines(Layout.split(GRID, (7, 8), [[0], [1]])) == [
        "   2     3     3",
        "┌─────┬─────┬─────┐",
        "│  0  │  1  │  2  │ 3",
        "├─────┼─────┼─────┤",
        "│  3  │  4  │  5  │ 4",
        "└─────┴─────┴─────┘",
    ]


def test_labels_of_empty_and_replicated_shards():
    assert draw_lines(Layout.split(GRID, (2,), [[1]]))[2] == "│ (0,3) │ 1,4 │ 2,5 │"
    assert draw_lines(Layout.split(GRID, ()))[1] == "│ all │"


def test_halo_is_drawn_only_on_its_dimension():
    layout = Layout(GRID, (8, 8), (Span((0,), None, (1, 1)), REPLICATED))
    assert draw_lines(layout)[:2] == ["░░░░░░░░░", "│ 0,1,2 │"]


def test_dynamic_sizes_are_drawn_as_question_marks():
    assert draw_lines(Layout.split(GRID, (make_symbol(None), 4), [[0]]))[1] == "│ 0,1,2 │ ?"
    assert draw_lines(Layout.split(Grid((make_symbol(None),)), (4,), [[0]]))[1] == "│  ?  │"


def test_diagram_size_is_bounded_for_large_grid():
    layout = Layout.split(Grid((64, 128, 16)), (1000, 1000), [[0], [1]])
    assert len(draw_lines(layout)) == 10
    assert f"{64 * 128 * 16 - 16} +15" in draw_lines(layout)[-2]
    assert len(layout._repr_html_()) < 20_000


@pytest.mark.parametrize("seed", range(60))
def test_diagram_has_one_tile_per_distinct_shard(seed):
    rng = random.Random(seed)
    grid = Grid(tuple(rng.choices([1, 2, 3], k=rng.randint(1, 4))))
    shape = rng.choices([0, 1, 2, 5, 6], k=seed % 6)
    axes = [[] for _ in range(len(shape) + 1)]
    for axis in rng.sample(range(len(grid.shape)), len(grid.shape)):
        rng.choice(axes).append(axis)
    layout = Layout.split(grid, shape, axes)
    devices_by_position = {}
    for device in range(grid.size):
        devices_by_position.setdefault(
            grid.get_position(grid.device(device), layout.axes), []
        ).append(device)

    def format_label(devices):
        if len(devices) == grid.size > 1:
            return "all"
        return (
            ",".join(map(str, devices)) if len(devices) < 4 else f"{devices[0]} +{len(devices) - 1}"
        )

    expected = [
        (format_label(x), get_box_volume(layout.get_core_box(grid.device(x[0]))) == 0)
        for x in devices_by_position.values()
    ]
    cells = TileDiagram.from_layout(layout, grid.size).cells
    assert sorted((x.device_label, x.is_empty) for row in cells for x in row) == sorted(expected)
    svg = ElementTree.fromstring(
        draw_svg(TileDiagram.from_layout(layout, MAX_SVG_TRACKS), "layout")
    )
    assert all(float(x.get("width")) > 0 < float(x.get("height")) for x in svg.iter("rect"))


def test_layouts_and_arrays_have_rich_and_html_reprs():
    layout = Layout.split(GRID, (2,), [[0]])
    array = ShardedArray.from_shards(layout, {device: np.zeros(1) for device in range(6)})
    for value in (layout, array):
        assert "split [dp] over a 2x3 grid" in value.__rich__().plain
        assert "│ 0,1,2 │ 3,4,5 │" in value.__rich__().plain
        assert ElementTree.fromstring(value._repr_html_()).find("svg") is not None
    assert "on devices [0]" in ShardedArray(None, {0: np.zeros(1)})._repr_html_()
