"""Accuracy of the math functions, against higher-precision results."""

import math

import numpy as np
import pytest
from codegen.harness import DTYPES, GenericOpHarness

REFERENCE_FUNCTIONS = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "erf": np.vectorize(math.erf)}
REFERENCE_FUNCTIONS |= {
    name: getattr(np, name) for name in ("sin", "cos", "tan", "expm1", "log1p", "cbrt")
}


@pytest.mark.parametrize("name", REFERENCE_FUNCTIONS)
@pytest.mark.parametrize("element", ["f32", "f64"])
def test_math_function_error_is_within_ulp_bound(name, element):
    dtype, rng = DTYPES[element], np.random.default_rng(0)
    random_bits = np.frombuffer(rng.bytes(50_000 * dtype.itemsize), dtype)
    scales = (0.1, 1, 4, 110, 760)
    x = np.concatenate([random_bits, *(rng.uniform(-s, s, 50_000).astype(dtype) for s in scales)])
    (actual,) = GenericOpHarness(
        "i", "i;i", f"%r = math.{name} %a : {element}\nlinalg.yield %r : {element}", [x], [x]
    ).run_native()
    with np.errstate(all="ignore"):
        exact = REFERENCE_FUNCTIONS[name](
            x.astype(np.float64 if element == "f32" else np.longdouble)
        )
        nearest = exact.astype(dtype)
    is_finite = np.isfinite(nearest)
    np.testing.assert_array_equal(actual[~is_finite], nearest[~is_finite])
    ulp_errors = abs(actual[is_finite] - exact[is_finite]) / np.spacing(abs(nearest[is_finite]))
    assert ulp_errors.max() <= (3 if name in ("exp", "log", "tanh", "erf") else 4)
