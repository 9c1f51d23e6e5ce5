import os
import re
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from user_programs import LAYER, LAYER_PLAN, LOOKUP, WEIGHT, X

RUN = "run m.mlir --plan p.toml"


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("run n.mlir", "n.mlir: No such file"),
        ("run .", ".: Is a directory"),
        ("run in.npz", "in.npz: this is not MLIR text"),
        ("run m.mlir --plan q.toml", "q.toml: No such file"),
        ("run m.mlir --inputs no.npz", "no.npz: No such file"),
        ("run m.mlir --inputs p.toml", "p.toml: this is neither an .npz nor"),
        ("run m.mlir --entry mian", "did you mean 'main'"),
        ("run m.mlir --disable shard-fus", "did you mean 'shard-fuse'"),
        ("run m.mlir --grid 2y3", "expected positive sizes"),
        ("run m.mlir --grid 9999x9999", "the limit is 1048576"),
        (f"{RUN} --grid 3", "p.toml: its grid differs from the provided grid 3"),
        (f"{RUN} --spmd", "p.toml: a per-device program takes no plan"),
        (f"{RUN} -o missing/out.npz", "missing/out.npz: cannot be written"),
        (f"{RUN} -o .", ".: cannot be written"),
        ("check m.mlir --expect in.npz", "in.npz: there is no array 'result0'"),
    ],
)
def test_invalid_options_are_rejected(cli_error, arguments, message):
    assert message in cli_error(arguments)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("weight =", "wieght =", "'wieght' matches nothing; did you mean 'weight'"),
        ('["tp"]', '["tpp"]', "no axis 'tpp'; did you mean 'tp'"),
        ("arguments", "argument", "did you mean 'arguments'"),
        ('["tp"]', '["tp"', "not valid TOML"),
        ('["tp"]', '[[], [], "tp"]', "splits dimension 2, but 'weight' is tensor<7x3xf32>"),
        ('["tp"]', '["tp", "tp"]', "uses axis 'tp' twice"),
        ('["tp"]', '["tp"]\n"w*" = []', "'weight' and 'w*' disagree"),
        ("weight =", "a.weight =", "put a name that has dots in quotes"),
        ("2", "0", "positive integer size"),
        ("2", "1000000", "the simulator runs at most 4096"),
        ("2", "2000000", "the limit is 1048576"),
        ('["tp"]', "[" * 5000, "not valid TOML"),
    ],
    ids=range(12),
)
def test_invalid_plans_are_rejected(cli_error, old, new, message):
    Path("p.toml").write_text(LAYER_PLAN.replace(old, new))
    assert message in cli_error(RUN)


@pytest.mark.parametrize(
    "text, message",
    [
        (LAYER.replace("subf", "subff"), "4:8: .*did you mean 'arith.subf'"),
        ("mesh.mesh @m(shape = 2)\n" + LAYER, "1:1: .*now called shard: write shard.grid"),
        ('"mesh.mesh"() : () -> ()\n' + LAYER, "1:.*now called shard"),
        ("func.func private @f(!mesh.sharding)", "1:.*now called shard: write shard.sharding"),
        ("module attributes {a = #mesh.partial<sum>} {}", "1:.*now called shard"),
        ("module {" * 60 + "}" * 60, "1:.*the limit is 50 levels"),
        (LAYER.replace("5x", "9999999999x"), "2:39: the limit for a dense constant is 4 GiB"),
        ("", "1:1: expected an op"),
    ],
    ids=range(8),
)
def test_invalid_programs_are_rejected(cli_error, text, message):
    Path("m.mlir").write_text(text)
    assert re.match(f"m.mlir:{message}", cli_error("run m.mlir"))


@pytest.mark.parametrize(
    "arrays, message",
    [
        ({"x": X, "weights": WEIGHT}, "no array 'weight' or 'arg1'; did you mean 'weights'"),
        ({"x": X, "weight": WEIGHT.T}, "expected tensor<7x3xf32>, but got shape (3, 7)"),
        ({"x": X, "weight": WEIGHT.astype("i4")}, "expected float32 values, but got int32"),
        ({"x": X, "weight": WEIGHT.astype("U3")}, "expected float32 values"),
        ({"x": X, "arg0": X, "weight": WEIGHT}, "'x' and 'arg0' both match 'x'"),
    ],
)
def test_arrays_that_mismatch_signature_are_rejected(cli_error, arrays, message):
    np.savez("in.npz", **arrays)
    actual = cli_error(f"{RUN} --inputs in.npz")
    assert actual.startswith("in.npz: ") and message in actual


def test_out_of_range_integer_is_rejected(cli_error):
    Path("m.mlir").write_text(LOOKUP)
    np.savez("in.npz", ids=np.full(40, 2**40), table=np.zeros(3))
    assert f"the value {2**40} does not fit in int32" in cli_error("run m.mlir --inputs in.npz")


def test_duplicate_array_name_across_files_is_rejected(cli_error):
    np.savez("more.npz", x=X)
    assert cli_error(f"{RUN} --inputs in.npz more.npz") == "'x' is in both in.npz and more.npz"


class MkdirOnUnpickle:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_pickled_inputs_are_rejected_without_unpickling(cli_error):
    np.savez("in.npz", x=np.full((5, 7), MkdirOnUnpickle()), weight=WEIGHT)
    assert cli_error(f"{RUN} --inputs in.npz").startswith("in.npz: ")
    with zipfile.ZipFile("model.pt", "w") as archive:
        archive.writestr("model/data.pkl", "")
    assert "this is a pickle" in cli_error(f"{RUN} --inputs model.pt")
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("name", ["in.npz", "in.safetensors"])
def test_truncated_files_are_rejected(cli_error, name):
    save_file({"x": X, "weight": WEIGHT}, "in.safetensors")
    contents = Path(name).read_bytes()
    for size in (0, 5, 40, len(contents) - 30):
        Path(name).write_bytes(contents[:size])
        assert cli_error(f"{RUN} --inputs {name}").startswith(f"{name}: ")


def test_corrupt_npz_data_is_rejected(cli_error):
    Path("in.npz").write_bytes(Path("in.npz").read_bytes().replace(X.tobytes(), (-X).tobytes()))
    assert cli_error(f"{RUN} --inputs in.npz").startswith("in.npz: cannot be read")


def test_rank_count_above_limit_is_rejected(cli_error):
    Path("p.toml").write_text("grid = { tp = 100000 }")
    assert "cannot start 100000 ranks; the limit" in cli_error(f"{RUN} --backend mpi")


def test_oversized_run_is_rejected_under_memory_and_cpu_ulimits(cli_argv):
    Path("m.mlir").write_text(LAYER.replace("7x", "900000000x").replace("x7", "x900000000"))
    ulimit_script = 'ulimit -v 3145728; ulimit -t 30; exec "$@"'
    limited_argv = ["sh", "-c", ulimit_script, "sh", *cli_argv(RUN)]
    process = subprocess.run(limited_argv, capture_output=True, text=True)
    assert process.returncode == 2
    assert re.fullmatch(r"error: m.mlir:1: .* GiB of memory, .* is 3.0 GiB\n", process.stderr)


def test_memory_limit_applies_to_program_with_mpi_ops(cli_error):
    tensor_type = "tensor<1000000000000xf32>"
    body = f'"mpi.init"() : () -> ()\n%y = arith.addf %x, %x : {tensor_type}\nreturn %y : {tensor_type}'
    Path("big.mlir").write_text(f"func.func @main(%x: {tensor_type}) -> {tensor_type} {{ {body} }}")
    assert "GiB of memory, and the limit" in cli_error("run big.mlir --spmd")
