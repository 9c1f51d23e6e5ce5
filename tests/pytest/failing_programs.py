"""Programs that fail on the devices that hold an out-of-range element of `ids`."""

import numpy as np

import xdsl_shard
from xdsl_shard import Plan, parse_module

LOOKUP = """
  %empty = tensor.empty() : tensor<12xf32>
  %values = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      ins(%ids : tensor<12xi32>) outs(%empty : tensor<12xf32>) {
    ^bb0(%id: i32, %out: f32):
      %index = arith.index_cast %id : i32 to index
      %value = tensor.extract %table[%index] : tensor<5xf32>
      linalg.yield %value : f32
  } -> tensor<12xf32>"""
SUM = """
  %zero = arith.constant dense<0.0> : tensor<f32>
  %sum = linalg.reduce { arith.addf } ins(%values : tensor<12xf32>) outs(%zero : tensor<f32>) dimensions = [0]"""
ROTATE = """
  %low = tensor.extract_slice %now[0] [1] [1] : tensor<12xf32> to tensor<1xf32>
  %high = tensor.extract_slice %now[1] [11] [1] : tensor<12xf32> to tensor<11xf32>
  %next = tensor.concat dim(0) %high, %low : (tensor<11xf32>, tensor<1xf32>) -> tensor<12xf32>"""
HEADER = "func.func @main(%ids: tensor<12xi32>, %table: tensor<5xf32>)"
TRIP_COUNT = """
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %first = tensor.extract %table[%c0] : tensor<5xf32>
  %count = arith.fptosi %first : f32 to i64
  %bound = arith.index_cast %count : i64 to index"""

SOURCES = {
    "sum": f"{HEADER} -> tensor<f32> {{ {LOOKUP} {SUM}\n return %sum : tensor<f32> }}",
    "local": f"{HEADER} -> tensor<12xf32> {{ {LOOKUP}\n return %values : tensor<12xf32> }}",
    "for": f"""{HEADER} -> tensor<12xf32> {{ {TRIP_COUNT} {LOOKUP}
      %result = scf.for %i = %c0 to %bound step %c1 iter_args(%now = %values) -> (tensor<12xf32>) {{
        {ROTATE}
        scf.yield %next : tensor<12xf32>
      }}
      return %result : tensor<12xf32> }}""",
    "while": f"""{HEADER} -> tensor<12xf32> {{ {TRIP_COUNT} {LOOKUP}
      %result, %n = scf.while (%a = %values, %i = %c0) : (tensor<12xf32>, index) -> (tensor<12xf32>, index) {{
        %continues = arith.cmpi slt, %i, %bound : index
        scf.condition(%continues) %a, %i : tensor<12xf32>, index
      }} do {{
      ^bb0(%now: tensor<12xf32>, %j: index):
        {ROTATE}
        %k = arith.addi %j, %c1 : index
        scf.yield %next, %k : tensor<12xf32>, index
      }}
      return %result : tensor<12xf32> }}""",
}
# A ring exchange, with the lookup between a send and its receive.
PER_DEVICE = f"""shard.grid @g(shape = ?)
  {HEADER} -> tensor<12xf32> {{
    %me = shard.process_linear_index on @g : index
    %size = shard.grid_shape @g axes = [0] : index
    %c1 = arith.constant 1 : index
    %following = arith.addi %me, %c1 : index
    %peer = arith.remui %following, %size : index
    %sent = shard.send %table on @g grid_axes = [0] destination = [%peer] : (tensor<5xf32>, index) -> tensor<5xf32>
    %received = shard.recv %table on @g grid_axes = [0] : (tensor<5xf32>) -> tensor<5xf32>
    %again = shard.send %table on @g grid_axes = [0] destination = [%peer] : (tensor<5xf32>, index) -> tensor<5xf32>
    {LOOKUP.replace("%table", "%received")}
    %sum = shard.all_reduce %values on @g grid_axes = [0] : tensor<12xf32> -> tensor<12xf32>
    %last = shard.recv %table on @g grid_axes = [0] : (tensor<5xf32>) -> tensor<5xf32>
    %result = shard.broadcast %sum on @g grid_axes = [0] root = [0] : (tensor<12xf32>) -> tensor<12xf32>
    return %result : tensor<12xf32>
  }}"""

IDS = np.arange(12) % 5
TABLE = np.array([2, 3, 5, 7, 11], np.float32)


def compile_program(name, comm, device_count=None, disable=()):
    device_count = device_count or comm.size
    if name not in SOURCES:
        disable = [*disable, *["monitor"] * (name == "unmonitored")]
        module = parse_module(PER_DEVICE)
        return xdsl_shard.compile(
            module, comm=comm, grid=[device_count], spmd=True, disable=disable
        )
    plan = Plan({"p": device_count}, {"ids": ["p"], "table": []})
    return xdsl_shard.compile(parse_module(SOURCES[name]), plan, comm, disable=disable)
