"""Slices, pads, concatenations and reshapes transfer only the elements whose device changes."""

import numpy as np
import pytest
from programs import count_collectives, run_and_check

from xdsl_shard import RunError

ROW_PLAN = {"grid": {"x": 4}, "arguments": {"u": ["x"]}, "results": {"result0": ["x"]}}
ROW_BYTES = 3 * 4


def build_function(result_type, body, arguments="%u: tensor<16x3xf32>"):
    return (
        f"func.func @main({arguments}) -> {result_type} {{\n{body}\nreturn %r : {result_type}\n}}"
    )


def test_slice_is_not_resharded_unless_layout_is_declared():
    body = (
        "%r = tensor.extract_slice %u[2, 0] [12, 3] [1, 1] : tensor<16x3xf32> to tensor<12x3xf32>"
    )
    text = build_function("tensor<12x3xf32>", body)
    assert run_and_check(text, {"x": 4}, {"u": ["x"]}).bytes_received == [0] * 4
    assert run_and_check(text, **ROW_PLAN).bytes_received == [ROW_BYTES, 0, 0, ROW_BYTES]


def test_strided_slice_does_not_transfer_skipped_rows():
    body = "%r = tensor.extract_slice %u[0, 0] [4, 3] [2, 1] : tensor<16x3xf32> to tensor<4x3xf32>"
    assert run_and_check(build_function("tensor<4x3xf32>", body), **ROW_PLAN).bytes_received == [
        0,
        ROW_BYTES,
        ROW_BYTES,
        ROW_BYTES,
    ]


ROLLS = {
    "slices": """
        %last = tensor.extract_slice %u[15, 0] [1, 3] [1, 1] : tensor<16x3xf32> to tensor<1x3xf32>
        %rest = tensor.extract_slice %u[0, 0] [15, 3] [1, 1] : tensor<16x3xf32> to tensor<15x3xf32>
        %r = tensor.concat dim(0) %last, %rest : (tensor<1x3xf32>, tensor<15x3xf32>) -> tensor<16x3xf32>""",
    "map": """
        %r = linalg.generic {
          indexing_maps = [affine_map<(i, j) -> ((i + 15) mod 16, j)>, affine_map<(i, j) -> (i, j)>],
          iterator_types = ["parallel", "parallel"]} ins(%u : tensor<16x3xf32>) outs(%u : tensor<16x3xf32>) {
        ^bb0(%x: f32, %_: f32):
          linalg.yield %x : f32
        } -> tensor<16x3xf32>""",
    "gather": """
        %c15 = arith.constant 15 : index
        %c16 = arith.constant 16 : index
        %r = tensor.generate {
        ^bb0(%i: index, %j: index):
          %ahead = arith.addi %i, %c15 : index
          %row = arith.remsi %ahead, %c16 : index
          %x = tensor.extract %u[%row, %j] : tensor<16x3xf32>
          tensor.yield %x : f32
        } : tensor<16x3xf32>""",
}


@pytest.mark.parametrize("variant", ROLLS)
def test_roll_receives_one_row_per_device(variant):
    assert (
        run_and_check(build_function("tensor<16x3xf32>", ROLLS[variant]), **ROW_PLAN).bytes_received
        == [ROW_BYTES] * 4
    )


def test_periodic_stencil_communicates_only_with_neighbors():
    body = """
        %last = tensor.extract_slice %u[15, 0] [1, 3] [1, 1] : tensor<16x3xf32> to tensor<1x3xf32>
        %first = tensor.extract_slice %u[0, 0] [1, 3] [1, 1] : tensor<16x3xf32> to tensor<1x3xf32>
        %p = tensor.concat dim(0) %last, %u, %first
          : (tensor<1x3xf32>, tensor<16x3xf32>, tensor<1x3xf32>) -> tensor<18x3xf32>
        %up = tensor.extract_slice %p[0, 0] [16, 3] [1, 1] : tensor<18x3xf32> to tensor<16x3xf32>
        %down = tensor.extract_slice %p[2, 0] [16, 3] [1, 1] : tensor<18x3xf32> to tensor<16x3xf32>
        %r = arith.subf %up, %down : tensor<16x3xf32>"""
    assert (
        run_and_check(build_function("tensor<16x3xf32>", body), **ROW_PLAN).bytes_received
        == [2 * ROW_BYTES] * 4
    )


def test_row_copy_is_sent_only_to_destination_device():
    body = """
        %row = tensor.extract_slice %u[1, 0] [1, 3] [1, 1] : tensor<16x3xf32> to tensor<3xf32>
        %r = tensor.insert_slice %row into %u[15, 0] [1, 3] [1, 1] : tensor<3xf32> into tensor<16x3xf32>"""
    assert run_and_check(build_function("tensor<16x3xf32>", body), **ROW_PLAN).bytes_received == [
        0,
        0,
        0,
        ROW_BYTES,
    ]


def test_concatenation_result_is_evenly_sharded():
    body = "%r = tensor.concat dim(0) %u, %u : (tensor<16x3xf32>, tensor<16x3xf32>) -> tensor<32x3xf32>"
    program = run_and_check(build_function("tensor<32x3xf32>", body), {"x": 4}, {"u": ["x"]})
    assert program.result_layouts[0].local_shape == (8, 3)
    assert program.bytes_received == [4 * ROW_BYTES, 8 * ROW_BYTES, 8 * ROW_BYTES, 4 * ROW_BYTES]


EXTRACT_AND_INSERT = build_function(
    "tensor<16x3xf32>",
    """%c1 = arith.constant 1 : index
    %x = tensor.extract %u[%i, %c1] : tensor<16x3xf32>
    %r = tensor.insert %x into %u[%j, %c1] : tensor<16x3xf32>""",
    "%u: tensor<16x3xf32>, %i: index, %j: index",
)


def test_extract_and_insert_transfer_one_element():
    u = np.arange(48, dtype=np.float32).reshape(16, 3)
    assert run_and_check(EXTRACT_AND_INSERT, **ROW_PLAN, inputs=[u, 5, 14]).bytes_received == [
        4,
        0,
        4,
        4,
    ]


@pytest.mark.parametrize("indices", [(16, 0), (0, 16), (-1, 0)])
def test_out_of_bounds_index_raises(indices):
    with pytest.raises(RunError, match=r"<text>:\d: .*out of bounds"):
        run_and_check(
            EXTRACT_AND_INSERT, **ROW_PLAN, inputs=[np.zeros((16, 3), np.float32), *indices]
        )


def test_expand_shape_assigns_one_grid_axis_per_result_dimension():
    body = """%r = tensor.expand_shape %u [[0, 1], [2]] output_shape [2, 8, 3]
        : tensor<16x3xf32> into tensor<2x8x3xf32>"""
    program = run_and_check(
        build_function("tensor<2x8x3xf32>", body), {"x": 2, "y": 4}, {"u": [["x", "y"]]}
    )
    assert (count_collectives(program), str(program.result_layouts[0])) == ({}, "[x, y, []]")


@pytest.mark.parametrize(
    ("split", "expected_collectives"), [(["x"], {}), ([[], "x"], {"all_to_all": 1})]
)
def test_collapse_shape_keeps_uneven_shards_split(split, expected_collectives):
    body = "%r = tensor.collapse_shape %u [[0, 1]] : tensor<16x3xf32> into tensor<48xf32>"
    program = run_and_check(build_function("tensor<48xf32>", body), {"x": 3}, {"u": split})
    assert (count_collectives(program), str(program.result_layouts[0])) == (
        expected_collectives,
        "[x at 0:15 15:30 30:48]",
    )


@pytest.mark.parametrize("row", ["15 - i", "i floordiv 2", "(i * 5) mod 16", "i ceildiv 3 + j"])
def test_general_affine_access_transfers_bounded_row_count(row):
    body = ROLLS["map"].replace("(i + 15) mod 16", row)
    program = run_and_check(
        build_function("tensor<16x3xf32>", body), {"x": 3}, {"u": ["x"]}, {"result0": ["x"]}
    )
    assert max(program.bytes_received) <= 6 * ROW_BYTES
