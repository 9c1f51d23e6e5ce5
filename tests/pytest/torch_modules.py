"""Helpers that export a PyTorch function and compare the program's results with eager PyTorch."""

import numpy as np
import torch

import xdsl_shard
from xdsl_shard.api.sharded_array import as_numpy

TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float64: 1e-12}


class FunctionModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def assert_equal_results(results, expected, labels=None):
    """Assert that shapes, dtypes and integers are equal, and that floats are within tolerance."""
    assert len(results) == len(expected)
    for index, (result, tensor) in enumerate(zip(results, expected)):
        label = labels[index] if labels else f"result{index}"
        actual, array = result.gather(), as_numpy(tensor)
        assert (actual.dtype, actual.shape) == (array.dtype, array.shape), label
        if tensor.is_floating_point():
            tolerance = TOLERANCES.get(tensor.dtype, 1e-5)
            np.testing.assert_allclose(
                actual.astype("f8"), array.astype("f8"), tolerance, tolerance / 10, err_msg=label
            )
        else:
            np.testing.assert_array_equal(actual, array, err_msg=label)


def check_expressions(expressions, **inputs):
    """Compare each line of `expressions` with eager PyTorch, unsharded and on a 2x2 grid."""
    lines = [line.strip() for line in expressions.strip().splitlines()]

    def evaluate(*tensors):
        scope = {"torch": torch, "F": torch.nn.functional, **dict(zip(inputs, tensors))}
        values = [(line, eval(line, scope)) for line in lines]
        return [
            (f"result {index} of {line}", x)
            for line, value in values
            for index, x in enumerate(value if isinstance(value, tuple) else [value])
        ]

    labels, expected = zip(*evaluate(*inputs.values()))
    function = FunctionModule(lambda *tensors: [x for _, x in evaluate(*tensors)])
    module, names = xdsl_shard.from_torch(function, list(inputs.values()))
    module = xdsl_shard.parse_module(str(module))
    splits = {name: ["a", "b"][: x.dim()] for name, x in zip(names, inputs.values())}
    for plan in (None, xdsl_shard.Plan({"a": 2, "b": 2}, splits)):
        assert_equal_results(xdsl_shard.compile(module, plan)(*inputs.values()), expected, labels)
