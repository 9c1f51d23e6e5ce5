import numpy as np
import pytest
from jit.programs import MatrixProgramGenerator

from xdsl_shard.frontends.mlir import parse_module
from xdsl_shard.interpreters.executor import Executor
from xdsl_shard.reference import evaluate
from xdsl_shard.transforms.optimize import optimize


def check_random_program(seed):
    generator = MatrixProgramGenerator(seed)
    original = parse_module(generator.generate_program())
    module = original.clone()
    if seed % 4:
        optimize(module)
        module.verify()
    executor = Executor(module, replay=seed % 7 != 0)
    calls = []
    for _ in range(4):
        arguments = generator.generate_arguments()
        original_arguments = [np.copy(argument) for argument in arguments]
        calls.append((executor(*arguments), evaluate(original, arguments)))
        np.testing.assert_equal(list(arguments), original_arguments)
    for results, expected in calls:
        for result, value in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, value, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("seed", range(20))
def test_random_program_matches_reference(seed):
    check_random_program(seed)
