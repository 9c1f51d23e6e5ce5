"""Which tensors become the arguments and results of an exported program, and under which names."""

import pickle
from collections import OrderedDict, UserDict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch_modules import FunctionModule, assert_equal_results

import xdsl_shard
from xdsl_shard import Plan, from_torch, parse_module
from xdsl_shard.cli import main
from xdsl_shard.errors import InputError

torch.manual_seed(0)
X = torch.randn(6, 4)


def compile_text(module, plan=None):
    return xdsl_shard.compile(parse_module(str(module)), plan)


def get_updated_names(module):
    attributes = xdsl_shard.entry_function(module).res_attrs
    return [x.data["shard.updates"].data if x.data else None for x in attributes]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_follow_inputs(dtype):
    network, x = nn.Sequential(nn.Linear(4, 3)).to(dtype), X.to(dtype)
    module, names = from_torch(network, (x,))
    program = compile_text(module, Plan({"tp": 2}, {"0.weight": ["tp"]}))
    assert names == program.argument_names == ("input", "0.weight", "0.bias")
    assert xdsl_shard.check(program, x, *network.parameters(), expect=[network(x)])


def test_updated_buffers_follow_own_results():
    norm = nn.BatchNorm1d(4)
    module, names = from_torch(norm, X)
    assert get_updated_names(module) == [None, *names[3:]]
    results = compile_text(module, Plan({"dp": 2}, {"input": ["dp"]}))(
        X, *norm.state_dict().values()
    )
    assert_equal_results(results, [norm(X), *norm.buffers()])


def test_updates_are_in_argument_order():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("assigned", torch.ones(4))
            self.register_buffer("cache", torch.zeros(6, 4), persistent=False)
            self.register_buffer("constant", torch.arange(4.0), persistent=False)

        def forward(self, x, state):
            self.cache[1] = x[0] + self.constant
            self.assigned = self.assigned + x[2]
            state["total"] = state["total"] + 1
            x.mul_(2)
            return x + self.cache

    model, x, state = Stateful(), X.clone(), {"total": torch.tensor(5)}
    module, names = from_torch(model, (x, state))
    assert names == ("x", "state.total", "assigned", "cache")
    assert get_updated_names(module) == [None, *names]
    results = compile_text(module)(x, state["total"], model.assigned, model.cache)
    assert_equal_results(results, [model(x, state), x, state["total"], model.assigned, model.cache])


class Pair(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor


@dataclass(frozen=True, slots=True)
class Batch:
    values: torch.Tensor
    scale: int


class Cache:
    def __init__(self, *keys):
        self.layers = [{"keys": x} for x in keys]
        self.owner = self


def test_nested_inputs_are_arguments():
    class Nested(nn.Module):
        def forward(self, pair, items, *, batch, options):
            total = pair.first - pair.second * items[0] + items[1][1]["a"]
            return total + batch.values * batch.scale - options["cache"].layers[0]["keys"]

    def create_inputs(a, b, c, d, e, f):
        return {
            "pair": Pair(a, b),
            "items": [c, (None, OrderedDict(a=d))],
            "batch": Batch(e, 3),
            "options": UserDict(cache=Cache(f)),
        }

    module, names = from_torch(Nested(), create_inputs(*[X] * 6))
    assert names == (
        "pair.first",
        "pair.second",
        "items.0",
        "items.1.1.a",
        "batch.values",
        "options.cache.layers.0.keys",
    )
    program = compile_text(module, Plan({"dp": 2}, {"items.*": ["dp"]}))
    assert_equal_results(
        program(*(values := torch.randn(6, 6, 4))), [Nested()(**create_inputs(*values))]
    )


def test_every_returned_tensor_is_a_result():
    def compute(x):
        return {"a": x + 1, "none": None, "batch": Batch(x * 2, 1), "cache": Cache(x, -x, x)}

    module, _ = from_torch(FunctionModule(compute), X)
    assert_equal_results(compile_text(module)(X), [X + 1, X * 2, X, -X, X])


def test_cache_that_is_passed_and_returned_is_returned_once():
    def append(x, cache):
        cache.layers[0]["keys"] = keys = torch.cat([cache.layers[0]["keys"], x])
        return keys.sum(0), cache

    module, names = from_torch(FunctionModule(append), (X, Cache(X)))
    assert names == ("input0", "input1.layers.0.keys")
    assert_equal_results(compile_text(module)(X, -X), [torch.zeros(4), torch.cat([-X, X])])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x, lambda: x + 1), "returns a function"),
        (lambda x: (row for row in x), "returns a generator"),
        (lambda x: {x + 1}, "set of tensors"),
        (lambda x: (x, x.sum().item()), "returns a Python number"),
    ],
)
def test_result_that_cannot_be_returned_is_an_error(function, message):
    with pytest.raises(InputError, match=message):
        from_torch(FunctionModule(function), X)


def test_weight_in_a_closure_is_not_a_constant():
    layer = nn.Linear(4, 4, bias=False)
    weight = layer.weight
    layer.register_forward_hook(lambda _module, _inputs, y: y + weight.sum())
    module, _ = from_torch(layer, X)
    results = compile_text(module)(X, torch.ones(4, 4))
    assert_equal_results(results, [X @ torch.ones(4, 4) + 16])


def test_meta_module_is_exported_without_allocating_weights():
    with torch.device("meta"):
        _, names = from_torch(nn.Linear(2**20, 2**20), torch.empty(2, 2**20))
    assert names == ("input", "weight", "bias")


@pytest.fixture(scope="module")
def tied():
    model = nn.Sequential(OrderedDict(embed=nn.Embedding(6, 4), head=nn.Linear(4, 6, bias=False)))
    model.head.weight = model.embed.weight
    return model, *from_torch(model, torch.tensor([1, 5, 0]))


@pytest.mark.parametrize(
    ("key", "names"),
    [
        ("embed.weight", None),
        ("head.weight", None),
        ("head.*", None),
        ("*.weight", None),
        ("embed.weight", ["input", "head.weight"]),
        ("head.weight", ["input", "embed.weight"]),
        ("head.weight", ["input", "embed.weight", "head.weight"]),
    ],
)
def test_plan_accepts_either_name_of_a_tied_weight(tied, key, names):
    program = compile_text(tied[1], Plan({"tp": 2}, {key: ["tp"]}, names=names))
    assert program.argument_layouts[1].local_shape == (3, 4)


def test_names_of_a_tied_weight_must_agree(tied):
    with pytest.raises(InputError, match="disagree"):
        compile_text(tied[1], Plan({"tp": 2}, {"embed.weight": ["tp"], "head.weight": []}))


@pytest.mark.parametrize("keys", [["head.weight"], ["embed.weight", "head.weight"]])
def test_files_accept_either_name_of_a_tied_weight(tied, keys, tmp_path, monkeypatch):
    model, module, names = tied
    monkeypatch.chdir(tmp_path)
    ids, weight = torch.tensor([2, 3, 4]), model.head.weight.detach()
    save_file({"input": ids, **{key: weight.clone() for key in keys}}, "in.safetensors")
    (tmp_path / "model.mlir").write_text(str(module))
    assert main(["run", "model.mlir", "--inputs", "in.safetensors", "-o", "out.npz"]) == 0
    np.testing.assert_allclose(np.load("out.npz")["result0"], model(ids).detach(), atol=1e-5)
    names = pickle.loads(pickle.dumps(names))
    assert (names, names[1].aliases) == (("input", "embed.weight"), ("head.weight",))
    np.testing.assert_array_equal(xdsl_shard.ArrayFiles("in.safetensors")[names[1]], weight)
