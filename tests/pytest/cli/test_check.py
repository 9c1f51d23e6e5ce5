import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from user_programs import LAYER, WEIGHT, X, Y
from xdsl.parser import Parser

import xdsl_shard
from xdsl_shard.rules import combiners
from xdsl_shard.runtime import numpy_collectives

CHECK = "check m.mlir --plan p.toml --inputs in.npz"


@pytest.mark.parametrize("element", ["f64", "f32", "f16", "bf16"])
def test_correct_program_passes_for_each_float_type(cli, element):
    Path("m.mlir").write_text(
        LAYER.replace("f32", element).replace("7x", "999x").replace("x7", "x999")
    )
    status, out, _ = cli("check m.mlir --plan p.toml")
    assert (status, out.splitlines()[-1]) == (0, "ok")


def test_expect_option_compares_results_with_file(cli):
    np.savez("right.npz", result0=Y)
    status, out, _ = cli(f"{CHECK} --expect right.npz")
    assert (status, "matches the expected values" in out) == (0, True)

    incorrect = Y.copy()
    incorrect[3, 1] *= 1.001
    np.savez("wrong.npz", result0=incorrect)
    status, out, _ = cli(f"{CHECK} --expect wrong.npz")
    assert status == 1
    assert "differs from the expected values: on device 0 at index [3, 1]" in out
    assert "sharding is not the cause" in out


def parse_failure_report(status, out, err):
    """
    Return the stage, op and element location of the first mismatch in a failed check's output.
    """
    result, stage, op, element, summary = map(str.strip, out.splitlines())
    assert (status, err, summary) == (1, "", "FAILED")
    assert result.startswith("result0 differs from the reference")
    return stage.split("'")[1], op.removeprefix("first op: "), element.partition(" it is")[0]


def test_fault_in_sharding_rule_is_located(cli, monkeypatch):
    monkeypatch.setitem(combiners._COMBINERS_BY_OP_NAME, "arith.addf", combiners.MAX)
    stage, op, element = parse_failure_report(*cli(CHECK))
    assert (stage, element) == ("partitioned", "on device 0 at index [0, 0]")
    assert op.startswith("m.mlir:3: linalg.matmul")


def test_op_without_location_is_identified_by_name(monkeypatch):
    monkeypatch.setitem(combiners._COMBINERS_BY_OP_NAME, "arith.addf", combiners.MAX)
    module = Parser(xdsl_shard.make_context(), LAYER).parse_module()
    program = xdsl_shard.compile(module, xdsl_shard.Plan({"tp": 2}, {"weight": ["tp"]}))
    divergence = xdsl_shard.check(program, X, WEIGHT).divergence
    assert divergence.stage == "partitioned"
    assert (divergence.op, divergence.producer_name) == (
        "%product = linalg.matmul",
        "shard.all_reduce",
    )


def test_fault_in_collective_is_located(cli, monkeypatch):
    original_all_reduce = numpy_collectives.all_reduce

    def corrupt_all_reduce(kind, inputs, outputs):
        received = original_all_reduce(kind, inputs, outputs)
        outputs[1][4, 2] += 1
        return received

    monkeypatch.setattr(numpy_collectives, "all_reduce", corrupt_all_reduce)
    assert parse_failure_report(*cli(CHECK)) == (
        "partitioned",
        "m.mlir:3: linalg.matmul, in its shard.all_reduce",
        "on device 1 at index [4, 2]",
    )


def test_fault_in_kernel_is_located():
    """Inject the fault in a subprocess, because compiled kernels are cached."""
    source = f"""
import sys
from xdsl_shard.cli import main
from xdsl_shard.codegen import operations
operations._INSTRUCTIONS["subf"] = "fadd"
sys.exit(main({CHECK.split()}))
"""
    process = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert parse_failure_report(process.returncode, process.stdout, process.stderr) == (
        "kernels",
        "m.mlir:4: arith.subf, in its linalg.generic",
        "on device 0 at local index [0, 0]",
    )
