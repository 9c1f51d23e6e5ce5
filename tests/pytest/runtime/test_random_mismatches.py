"""
Each device runs a separate list of communication ops. MPI returns the simulator's results, or
raises when the simulator does.
"""

from random import Random

import numpy as np
import pytest
from ranks import run_on_ranks

import xdsl_shard

T, DYNAMIC = "tensor<4x4xi32>", "tensor<?x?xi32>"
DEVICES = range(4)


def generate_collective(random):
    axes = random.choice([[0], [1], [0, 1], [1, 0]])
    root, dim = f"root = {[random.randrange(2) for _ in axes]}", random.randrange(2)
    reduction = f"reduction = {random.choice(['sum', 'max', 'average'])}"
    operands = f"%x on @g grid_axes = {axes}"
    types = f"{DYNAMIC} -> {DYNAMIC}"
    rooted_types = f"({DYNAMIC}) -> {DYNAMIC}"
    return random.choice(
        [
            f"all_reduce {operands} {reduction} : {types}",
            f"all_gather {operands} gather_axis = {dim} : {types}",
            f"all_to_all {operands} split_axis = {dim} concat_axis = {1 - dim} : {types}",
            f"reduce_scatter {operands} {reduction} scatter_axis = {dim} : {types}",
            f"shift {operands} shift_axis = {axes[0]} offset = 1 rotate : {types}",
            f"broadcast {operands} {root} : {rooted_types}",
            f"reduce {operands} {reduction} {root} : {rooted_types}",
            f"gather {operands} gather_axis = {dim} {root} : {rooted_types}",
            f"scatter {operands} scatter_axis = {dim} {root} : {rooted_types}",
            f"update_halo %x on @g split_axes = [{axes}] halo_sizes = [1, {dim}] : {DYNAMIC}",
        ]
    )


def generate_matching_op_lists(random):
    op_lists = [[] for _ in DEVICES]
    for _ in range(random.randint(1, 3)):
        if random.random() < 0.3:
            endpoints = sender, receiver = random.choice(DEVICES), random.choice(DEVICES)
            source, destination = (list(divmod(device, 2)) for device in endpoints)
            operands, types = "%x on @g grid_axes = [0, 1]", f"({DYNAMIC}) -> {DYNAMIC}"
            op_lists[sender].append(f"send {operands} destination = {destination} : {types}")
            op_lists[receiver].append(f"recv {operands} source = {source} : {types}")
        else:
            op = generate_collective(random)
            for ops in op_lists:
                ops.append(op)
    return op_lists


def generate_program(seed):
    random = Random(seed)
    ops = random.choice(op_lists := generate_matching_op_lists(random))
    op_index = random.randint(0, len(ops))
    match random.randrange(6):
        case 0:
            del ops[op_index - 1 : op_index]
        case 1:
            ops[op_index : op_index + 1] = [generate_collective(random)]
        case 2:
            random.shuffle(ops)

    def format_region(ops):
        lines = [f"%y{index} = shard.{op}" for index, op in enumerate(ops)]
        return "\n".join(
            ["{", *lines, f"scf.yield {f'%y{len(ops) - 1}' if ops else '%x'} : {DYNAMIC} }}"]
        )

    cases = "\n".join(f"case {device} {format_region(op_lists[device])}" for device in DEVICES[:-1])
    return f"""shard.grid @g(shape = 2x2)
      func.func @main(%a: {T}) -> {DYNAMIC} {{
        %x = tensor.cast %a : {T} to {DYNAMIC}
        %me = shard.process_linear_index on @g : index
        %r = scf.index_switch %me -> {DYNAMIC} {cases} default {format_region(op_lists[-1])}
        return %r : {DYNAMIC}
      }}"""


def run_program(seed, comm):
    """Return the result shards of the program for `seed`, or None if it raises `RunError`."""
    disable = ["shared-memory"] * (seed % 2)
    module = xdsl_shard.parse_module(generate_program(seed))
    program = xdsl_shard.compile(module, comm=comm, spmd=True, disable=disable)
    try:
        (result,) = program(np.arange(64, dtype=np.int32).reshape(4, 4, 4) ** 2)
    except xdsl_shard.RunError:
        return None
    return [shard.tolist() for shard in result.all_shards().values()]


def run_programs(comm, seeds):
    return {seed: run_program(seed, comm) for seed in seeds}


@pytest.mark.parametrize("count", [20, pytest.param(400, marks=pytest.mark.slow)])
def test_mpi_results_and_failures_match_simulator(count):
    expected = run_programs(None, range(count))
    assert 0.1 < list(expected.values()).count(None) / count < 0.6
    assert run_on_ranks(4, run_programs, range(count)) == [expected] * 4
