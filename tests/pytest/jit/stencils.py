"""Per-device stencil programs in the form that `shard-partition` emits."""

import numpy as np


def _format_pad(source, source_type, result_type, low, high):
    return f"""tensor.pad {source} low{low} high{high} {{
      ^bb0(%i: index, %j: index):
        tensor.yield %zero : f32
      }} : {source_type} to {result_type}"""


def build_jacobi(row_count, column_count, step_count, device_count=None, wave=False):
    """
    Return a Jacobi program with `row_count` rows per device.

    If `step_count` is None, the argument `%count` is the trip count. With `wave`, time step `k`
    also subtracts the result of step `k - 2`.
    """
    t, row_padded_type, padded_type = (
        f"tensor<{row_count + a}x{column_count + b}xf32>" for a, b in ((0, 0), (2, 0), (2, 2))
    )
    slices = "\n".join(
        f"%{name} = tensor.extract_slice %q{offsets} [{row_count}, {column_count}] [1, 1] : {padded_type} to {t}"
        for name, offsets in {"n": [0, 1], "s": [2, 1], "w": [1, 0], "e": [1, 2]}.items()
    )
    exchange = (
        f"shard.update_halo %p on @g split_axes = [[0]] halo_sizes = [1, 1] : {row_padded_type}"
    )
    return f"""
      {f"shard.grid @g(shape = {device_count})" if device_count else ""}
      func.func @main(%start: {t}, %count: index) -> {t} {{
        %c0 = arith.constant 0 : index
        %c1 = arith.constant 1 : index
        %steps = arith.constant {step_count or 0} : index
        %zero = arith.constant 0.0 : f32
        %quarter = arith.constant dense<0.25> : {t}
        %r:{1 + wave} = scf.for %k = %c0 to {"%count" if step_count is None else "%steps"} step %c1
            iter_args(%u = %start{", %old = %start" * wave}) -> ({t}{f", {t}" * wave}) {{
          %p = {_format_pad("%u", t, row_padded_type, [1, 0], [1, 0])}
          %h = {exchange if device_count else f"tensor.cast %p : {row_padded_type} to {row_padded_type}"}
          %q = {_format_pad("%h", row_padded_type, padded_type, [0, 1], [0, 1])}
          {slices}
          %ns = arith.addf %n, %s : {t}
          %we = arith.addf %w, %e : {t}
          %sum = arith.addf %ns, %we : {t}
          %mean = arith.mulf %sum, %quarter : {t}
          %next = arith.subf %mean, {"%old" if wave else "%mean"} : {t}
          scf.yield {f"%next, %u : {t}, {t}" if wave else f"%mean : {t}"}
        }}
        return %r#0 : {t}
      }}"""


def compute_jacobi(u, step_count, wave=False):
    previous = u
    for _ in range(step_count):
        padded = np.pad(u, 1)
        mean = (
            (padded[:-2, 1:-1] + padded[2:, 1:-1]) + (padded[1:-1, :-2] + padded[1:-1, 2:])
        ) * np.float32(0.25)
        u, previous = mean - previous if wave else mean, u
    return u
