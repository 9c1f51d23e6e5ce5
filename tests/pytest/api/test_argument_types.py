"""Plans passed as dicts, and API arguments of the wrong type."""

from pathlib import Path

import numpy as np
import pytest
from user_programs import LAYER, LAYER_PLAN, WEIGHT, X, Y

import xdsl_shard
from xdsl_shard import InputError, Plan

PLAN_DICT = {"grid": {"tp": 2}, "arguments": {"weight": ["tp"]}}


@pytest.fixture(scope="module")
def namespace():
    module = xdsl_shard.parse_module(LAYER)
    program = xdsl_shard.compile(module, PLAN_DICT)
    names = {name: getattr(xdsl_shard, name) for name in xdsl_shard.__all__}
    return globals() | names | {"module": module, "program": program, "Path": Path}


def test_dict_plan_equals_toml_plan(namespace):
    assert namespace["program"].plan == Plan.parse(LAYER_PLAN)
    np.testing.assert_array_equal(namespace["program"](X, WEIGHT)[0].gather(), Y)
    assert xdsl_shard.search(namespace["module"], plan=PLAN_DICT).plan.grid == {"tp": 2}
    assert list(PLAN_DICT) == ["grid", "arguments"]


@pytest.mark.parametrize(
    "call, message",
    [
        ("compile(module, {'tp': 2})", "plan: unknown key 'tp'; the keys are grid,"),
        ("compile(module, {3: 2})", "plan: unknown key '3'"),
        ("compile(module, {})", "plan: it needs a grid"),
        ("compile(module, ['tp'])", "plan: expected a path, a dict or a Plan, but got list"),
        ("compile(module, LAYER_PLAN)", "parse text with"),
        ("compile(LAYER)", "parse text with"),
        ("compile(None)", "source: expected a path or a ModuleOp, but got NoneType"),
        ("compile((module, ['x']))", "source: expected a path or a ModuleOp, but got tuple"),
        ("compile(module, None, 2)", "comm: expected an mpi4py communicator, but got int"),
        ("compile(module, entry=0)", "entry: expected"),
        ("compile(module, grid=2)", "grid: expected"),
        ("compile(module, grid={'tp': 2})", "expected positive sizes"),
        ("compile(module, disable=None)", "disable: expected"),
        ("compile(module, disable=[1])", "disable: expected"),
        ("Plan({0: 2})", "grid axis 0 needs a string"),
        ("Plan({'tp': 2}, {0: ['tp']})", "key 0 must be a string"),
        ("Plan.load(None)", "path: expected a path"),
        ("Plan.parse(Path('p.toml'))", "text: expected a string"),
        ("parse_module(LAYER.encode())", "text: expected a string"),
        ("read_module(module)", "path: expected a path"),
        ("evaluate('m.mlir', [])", "module: expected a ModuleOp"),
        ("search(module, 'tp=2')", "grid: expected a mapping"),
        ("search(module, {'tp': 2}, '2GB')", "memory limit: expected a number"),
        ("search(module, {'tp': 2}, rates='rates.toml')", "rates: expected a Rates"),
        ("search(program, {'tp': 2})", "source: expected"),
        ("calibrate(None)", "comm: expected"),
        ("check('m.mlir')", "program: expected a Program"),
        ("check(program, expect={'result0': Y})", "expect: expected"),
        ("check(program, seed=None)", "seed: expected an integer"),
        ("program.cost(rates={})", "rates: expected a Rates"),
        ("program.explain(rates='rates.toml')", "rates: expected a Rates"),
        ("program(None, WEIGHT)", "argument 'x'"),
        ("program({'x': X}, WEIGHT)", "argument 'x'"),
        ("program(X.astype(str), WEIGHT)", "argument 'x'"),
        ("program([[1.0], [1.0, 2.0]], WEIGHT)", "sequences of different lengths"),
        ("Rates(flops_per_second='5e10')", "flops_per_second: expected a number"),
        ("Rates(axes={'tp': {}})", "expected a Link"),
        ("ShardedArray.from_shards(None, {})", "layout: expected a Layout"),
        ("ShardedArray.from_shards(program.result_layouts[0], [Y, Y])", "shards: expected"),
        ("ArrayFiles(['in.npz'])", "paths: expected a path, but got list"),
        ("ArrayFiles().select('x')", "names: expected a list"),
        ("write_arrays('out.npz', [X])", "arrays: expected a mapping"),
        ("write_arrays('out.npz', {'x': None})", "'x' is not an array of numbers"),
        ("write_arrays('out.safetensors', {0: X})", "expected a string"),
        ("layout_of('x')", "value: expected an SSAValue"),
        ("annotate(program.function.args[0], GridOp('g', [2]), [0])", "split_axes: expected"),
        ("annotate(program.function.args[0], GridOp('g', [2]), ['tp'])", "split_axes: expected"),
        ("Simulator(2)", "grid: expected"),
    ],
)
def test_wrong_type_raises_short_input_error(namespace, call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError) as raised:
        eval(call, namespace)
    assert message in str(raised.value)
    assert len(str(raised.value).splitlines()) == 1 and len(str(raised.value)) < 160
