"""An export changes nothing that the caller has, and its failures are `InputError`s."""

import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch_modules import FunctionModule, assert_equal_results

import xdsl_shard
from xdsl_shard import from_torch
from xdsl_shard.errors import InputError
from xdsl_shard.frontends.pytorch import lowering

X = torch.arange(-12.0, 12.0).reshape(6, 4)


class Stateful(nn.Module):
    def __init__(self, finish):
        super().__init__()
        layer = nn.Linear(4, 4)
        self.layers = nn.Sequential(layer, layer, nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.layers[2].weight = layer.weight
        self.finish, self.call_count, self.history = finish, 0, {"outputs": []}
        self.counts, self.generator = np.zeros(2), np.random.default_rng(0)

    def forward(self, x, state):
        x.add_(random.random() + np.random.rand() + self.generator.random())
        state["items"].append(x)
        state["call_count"] = self.call_count = self.call_count + 1
        self.last = y = self.layers(x)
        self.history["outputs"].append(y)
        self.counts += 1
        self.register_buffer("added", y)
        self.eval()
        torch.manual_seed(123)
        return self.finish(y)


def get_state(model):
    return {
        "attributes": [{k: id(x) for k, x in vars(each).items()} for each in model.modules()],
        "tensors": {k: (id(x), x.tolist()) for k, x in model.state_dict(keep_vars=True).items()},
        "containers": (len(model.history["outputs"]), model.counts.tolist()),
        "generator": model.generator.bit_generator.state,
        "rng": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]),
    }


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (torch.relu, None),
        (lambda y: 1 / 0, "ZeroDivisionError"),
        (torch.linalg.svdvals, "svd"),
    ],
)
def test_module_and_inputs_are_unchanged(finish, message):
    model, x, state = Stateful(finish), X.clone(), {"items": []}
    expected = get_state(model)
    with pytest.raises(InputError, match=message) if message else nullcontext():
        from_torch(model, (x, state))
    assert get_state(model) == expected
    assert state == {"items": []}
    assert torch.equal(x, X)


def test_shared_submodule_has_one_set_of_arguments():
    layer = nn.Linear(4, 4)
    model = nn.Sequential(layer, layer)
    module, names = from_torch(model, X)
    assert names == ("input", "0.weight", "0.bias")
    assert type(layer.weight) is nn.Parameter
    assert_equal_results(xdsl_shard.compile(module)(X, *layer.parameters()), [model(X)])


@pytest.mark.parametrize(
    "update", [lambda total, x: total.add_(1), lambda total, x: total[:1].copy_(x[0, :1])]
)
def test_update_of_an_unregistered_tensor_is_an_error(update):
    total = torch.zeros(4)
    with pytest.raises(InputError, match=r"register.*buffer"):
        from_torch(FunctionModule(lambda x: x + update(total, x)), X)
    assert not total.any()


class Failing(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case

    def forward(self, x):
        x = x.exp() + 1
        match self.case:
            case "aten.native_dropout":
                x = nn.functional.dropout(x)
            case "aten.histc":
                x = x.histc()
            case "cond":
                x = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
            case "GuardOnDataDependentSymNode":
                x = x if x.sum() > 0 else -x
        return x.tanh() * 2


@pytest.mark.parametrize(
    "case", ["aten.native_dropout", "aten.histc", "cond", "GuardOnDataDependentSymNode"]
)
def test_error_names_the_op_and_the_source_line(case):
    with open(__file__) as file:
        line = file.read().splitlines().index(f'            case "{case}":') + 2
    with pytest.raises(InputError, match=rf"test_isolation.py:{line}: .*{case}"):
        from_torch(Failing(case), X)


def test_crash_of_torch_mlir_is_an_error(monkeypatch, capfd):
    monkeypatch.setattr(lowering, "remove_unsigned_types", lambda graph: None)
    with pytest.raises(InputError, match=r"aten.mul.Tensor: .* uint8\[6, 4\]"):
        from_torch(FunctionModule(lambda x: (x * 2).float()), X.to(torch.uint8))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("module", "inputs", "message"),
    [
        (torch.relu, X, "expected a torch.nn.Module"),
        (nn.LazyLinear(3), X, "'weight' is uninitialized"),
        (nn.Identity(), X.to_sparse(), "'input' is sparse"),
        (nn.Identity(), X.to(torch.float8_e4m3fn), "'input' has dtype"),
        (nn.Linear(4, 4), {"input": X, "weight": X}, "'weight' names"),
        (nn.Linear(5, 4), X, "torch.export failed"),
    ],
)
def test_invalid_module_or_input_is_an_error(module, inputs, message):
    with pytest.raises(InputError, match=message):
        from_torch(module, inputs)
