"""Outputs that are inputs, piped inputs, checkpoints and `.npy` files."""

import io
import json
import os
import shlex
import subprocess
import sys
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from user_programs import LAYER, LAYER_PLAN, WEIGHT, X, Y

from xdsl_shard import ArrayFiles, InputError
from xdsl_shard.runtime.launch import build_mpiexec_command

RUN = "run m.mlir --plan p.toml"
COMMAND = shlex.join([sys.executable, "-m", "xdsl_shard"])
INDEX = "snapshot/model.safetensors.index.json"


def read_tree():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_result_is_correct(path="out.npz"):
    np.testing.assert_array_equal(np.load(path)["result0"], Y)


def run_shell(script):
    return subprocess.run(["bash", "-c", script], input=b"", capture_output=True, timeout=60)


@pytest.fixture
def snapshot():
    """A checkpoint in the Hugging Face cache layout: symlinks to blobs, plus unrelated files."""
    Path("blobs").mkdir(), Path("snapshot").mkdir()
    weight_map = {"x": "model-1.safetensors", "weight": "model-2.safetensors"}
    save_file({"x": X, "weight": 0 * WEIGHT}, "blobs/0")
    save_file({"weight": WEIGHT}, "blobs/1")
    Path("blobs/2").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    for blob, name in enumerate([*weight_map.values(), Path(INDEX).name]):
        Path("snapshot", name).symlink_to(f"../blobs/{blob}")
    save_file({"x": 0 * X}, "snapshot/consolidated.safetensors")
    Path("snapshot/config.json").write_text("{}")


@pytest.fixture
def pipe_to_stdin():
    saved_descriptor = os.dup(0)

    def write_stdin(data):
        reader, writer = os.pipe()
        os.write(writer, data)
        os.dup2(reader, 0)
        os.close(reader), os.close(writer)

    yield write_stdin
    os.dup2(saved_descriptor, 0)
    os.close(saved_descriptor)


@pytest.mark.parametrize(
    "arguments",
    [
        "run m.mlir -o m.mlir",
        "run m.mlir -o missing/../m.mlir",
        "run m.mlir -o symbolic_link",
        "run symbolic_link -o m.mlir",
        "run m.mlir -o hard_link",
        f"{RUN} -o p.toml --backend mpi",
        f"{RUN} --inputs in.npz -o ./in.npz",
        f"{RUN} --inputs snapshot -o snapshot/model-2.safetensors",
        f"{RUN} --inputs snapshot -o {INDEX}",
        f"{RUN} --inputs {INDEX} -o blobs/0",
        "compile m.mlir --emit mpi -o m.mlir",
        "compile m.mlir --plan p.toml --emit mpi -o p.toml",
        "search m.mlir --grid tp=2 -o m.mlir",
        "search m.mlir --plan p.toml -o p.toml",
        "search m.mlir --grid tp=2 --rates rates.toml -o rates.toml",
        "explain m.mlir --html hard_link",
        "explain m.mlir --rates rates.toml --html rates.toml",
    ],
)
def test_output_that_is_an_input_is_rejected(cli_error, snapshot, arguments):
    Path("rates.toml").write_text("op_seconds = 1e-6\n")
    Path("symbolic_link").symlink_to("m.mlir")
    Path("hard_link").hardlink_to("m.mlir")
    expected_tree = read_tree()
    assert "the output would overwrite the input" in cli_error(arguments)
    assert read_tree() == expected_tree


def test_output_that_is_redirected_stdin_is_rejected():
    process = run_shell(f"{COMMAND} run - -o m.mlir < m.mlir")
    assert (process.returncode, Path("m.mlir").read_text()) == (2, LAYER)


@pytest.mark.parametrize(
    "arguments, path",
    [
        ("run {} --plan p.toml", "m.mlir"),
        ("run m.mlir --plan {}", "p.toml"),
        ("run m.mlir --inputs {}", "in.npz"),
        ("check m.mlir --inputs in.npz --expect {}", "y.npy"),
        ("compile {} --plan p.toml --emit partitioned", "m.mlir"),
        ("explain m.mlir --rates {}", "rates.toml"),
        ("search {} --grid tp=2", "m.mlir"),
    ],
)
def test_dash_reads_stdin(cli, pipe_to_stdin, arguments, path):
    np.save("y.npy", Y)
    Path("rates.toml").write_text("op_seconds = 1e-3\n")
    expected = cli(arguments.format(path))
    pipe_to_stdin(Path(path).read_bytes())
    status, out, _ = cli(arguments.format("-"))
    assert (status, out.replace("<stdin>", path)) == (0, expected.out)


def test_errors_name_stdin(cli_error, pipe_to_stdin):
    pipe_to_stdin(LAYER.replace("subf", "sub").encode())
    assert cli_error("run -").startswith("<stdin>:4:")
    assert "PROGRAM and --plan name the same stream" in cli_error("run - --plan /dev/stdin")
    assert cli_error("run /dev/fd/999") == "/dev/fd/999: the file descriptor is not open"


def test_array_files_rejects_a_fifo():
    os.mkfifo("fifo")
    with pytest.raises(InputError, match="fifo: arrays need a seekable file"):
        ArrayFiles("fifo")


@pytest.mark.parametrize("output", [pytest.param("-", marks=pytest.mark.slow), "/dev/stdout"])
def test_stdout_contains_only_output_file(output):
    Path("log").write_bytes(b"earlier")
    assert run_shell(f"{COMMAND} {RUN} --inputs in.npz -o {output} >> log").returncode == 0
    contents = Path("log").read_bytes()
    assert contents.startswith(b"earlierPK") and b"device" not in contents
    assert_result_is_correct(io.BytesIO(contents.removeprefix(b"earlier")))


def test_spawned_ranks_read_and_write_pipes():
    save_file({"x": X, "weight": WEIGHT}, "in.safetensors")
    process = run_shell(
        f"cat m.mlir | {COMMAND} run - --plan <(cat p.toml) --inputs <(cat in.safetensors) "
        "--backend mpi -o /dev/fd/7 7>&1 >/dev/null | cat > out.npz"
    )
    assert process.stderr == b""
    assert_result_is_correct()


def test_ranks_under_mpiexec_read_pipes():
    os.mkfifo("fifo")
    process = run_shell(
        f"timeout 50 cp p.toml fifo & cat m.mlir | {shlex.join(build_mpiexec_command(2))} {COMMAND} "
        "run /dev/stdin --plan fifo --inputs in.npz --backend mpi -o out.npz"
    )
    assert process.returncode == 0, process.stderr
    assert_result_is_correct()


@pytest.mark.slow
def test_compile_reads_stdin_on_rank_0_only():
    script = (
        "import xdsl_shard; from mpi4py import MPI; "
        "assert xdsl_shard.compile('m.mlir', '/dev/stdin', MPI.COMM_WORLD).grid.size == 2"
    )
    command = [*build_mpiexec_command(2), sys.executable, "-c", script]
    process = subprocess.run(command, input=LAYER_PLAN, text=True, capture_output=True, timeout=60)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("inputs", ["snapshot", "snapshot/", INDEX, f"snapshot {INDEX}"])
def test_checkpoint_is_read_through_its_index(cli, snapshot, inputs):
    assert cli(f"{RUN} --inputs {inputs} -o out.npz").status == 0
    assert_result_is_correct()


def test_checkpoint_directory_without_index_is_read(cli, cli_error):
    Path("checkpoint").mkdir()
    assert cli_error(f"{RUN} --inputs checkpoint").endswith("has no .safetensors file")
    save_file({"x": X}, "checkpoint/a.safetensors")
    save_file({"weight": WEIGHT}, "checkpoint/b.safetensors")
    Path("checkpoint/._a.safetensors").write_text("macOS metadata")
    assert cli(f"{RUN} --inputs checkpoint -o out.npz").status == 0
    assert_result_is_correct()


@pytest.mark.parametrize(
    "path, contents, message",
    [
        ("blobs/1", None, "snapshot/model-2.safetensors: No such file"),
        ("blobs/1", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("blobs/2", '{"weight_map": ', "not valid JSON"),
        ("blobs/2", "// comment\n{}", "not valid JSON"),
        ("blobs/2", "[]", "expected a 'weight_map'"),
        ("blobs/2", '{"weight_map": []}', "expected a 'weight_map'"),
        ("blobs/2", '{"weight_map": {"x": "model-2.safetensors"}}', "'x' is not in snapshot/"),
    ],
)
def test_corrupt_checkpoint_is_rejected(cli_error, snapshot, path, contents, message):
    Path(path).unlink() if contents is None else Path(path).write_text(contents)
    assert message in cli_error(f"{RUN} --inputs snapshot")


@pytest.mark.parametrize("name", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"])
def test_f8_arrays_are_converted(cli, name):
    weight = (2**WEIGHT / 4).astype(getattr(ml_dtypes, f"float8_{name}"))
    save_file({"x": X, "weight": weight, "empty": weight[:0], "one": weight[0, 0, ...]}, "f8")
    assert cli(f"{RUN} --inputs f8 -o out.npz").status == 0
    np.testing.assert_array_equal(np.load("out.npz")["result0"], -X @ (2**WEIGHT / 4))
    assert np.asarray(ArrayFiles("f8")["one"]) == 0.25
    assert np.asarray(ArrayFiles("f8")["empty"]).shape == (0, 3)


def test_f8_array_without_its_scale_is_rejected(cli_error):
    weight = WEIGHT.astype(ml_dtypes.float8_e4m3fn)
    save_file({"x": X, "weight": weight, "weight_scale_inv": np.ones(1)}, "f8")
    assert "its scale 'weight_scale_inv' is not an argument" in cli_error(f"{RUN} --inputs f8")


def test_slice_of_f8_or_npy_array_allocates_only_the_slice():
    ones = np.ones((1024, 1024), np.float32)
    save_file({"a": ones.astype(ml_dtypes.float8_e5m2)}, "f8")
    np.save("b.npy", ones)
    tracemalloc.start()
    try:
        slices = [array[:, :16] for array in ArrayFiles("f8", "b.npy").values()]
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(slices, [ones[:, :16]] * 2)
    assert peak_bytes < ones.size // 2


@pytest.mark.parametrize("names", [("x", "weight"), ("arg0", "arg1"), ("batch", "weight")])
def test_npy_files_are_read_and_written(cli, names):
    np.save(names[0], np.asfortranarray(X, ">f8")), np.save(names[1], WEIGHT)
    inputs = f"--inputs {names[1]}.npy {names[0]}.npy"
    assert cli(f"{RUN} {inputs} -o out.npy").status == 0
    np.testing.assert_array_equal(np.load("out.npy"), Y)
    assert cli(f"check m.mlir {inputs} --expect out.npy").status == 0


def test_ambiguous_or_pickled_npy_files_are_rejected(cli_error):
    np.save("a", X), np.save("b", WEIGHT), np.save("x", np.array([None]))
    assert "there is no array 'x' or 'arg0'" in cli_error(f"{RUN} --inputs a.npy b.npy")
    assert cli_error(f"{RUN} --inputs x.npy b.npy").startswith("x.npy: cannot be read")


def test_npy_output_for_two_results_is_rejected_before_the_run(cli_error):
    Path("m.mlir").write_text("func.func @main(%x: f32) -> (f32, f32) { return %x, %x : f32, f32 }")
    assert "holds one array, but there are 2" in cli_error("run m.mlir --inputs missing -o out.npy")
    assert not Path("out.npy").exists()
