import os
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from user_programs import LAYER, LAYER_PLAN, LOOKUP, WEIGHT, X, Y

from xdsl_shard.cli import COMMANDS, progress

RUN = "run m.mlir --plan p.toml"
GATHER = """shard.grid @g(shape = ?)
func.func @main(%x: tensor<?xi32>) -> (tensor<?xi32>, tensor<?xi32>) {
  %all = shard.all_gather %x on @g grid_axes = [0] gather_axis = 0 : tensor<?xi32> -> tensor<?xi32>
  return %all, %x : tensor<?xi32>, tensor<?xi32>
}"""


def test_run_writes_results_and_prints_summary(cli):
    status, out, err = cli(f"{RUN} --inputs in.npz -o out.npz")
    assert (status, err) == (0, "")
    assert out.splitlines() == [
        f"result0: float32[5, 3], not split, from {Y.min():g} to {Y.max():g}",
        "2 devices: 1 all_reduce; each received 60 bytes",
    ]
    np.testing.assert_array_equal(np.load("out.npz")["result0"], Y)


def test_inputs_are_merged_from_multiple_files_and_unused_arrays_ignored(cli):
    np.savez("x.npz", arg0=X)
    save_file({"weight": WEIGHT, "spare": X}, "w.safetensors")
    assert cli(f"{RUN} --inputs x.npz w.safetensors -o out.safetensors -q") == (0, "", "")
    np.testing.assert_array_equal(load_file("out.safetensors")["result0"], Y)
    assert Path("out.safetensors").stat().st_mode == Path("x.npz").stat().st_mode


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        lambda x: x.astype(">f4"),
        lambda x: np.asfortranarray(x.astype(">f8")),
        lambda x: x.astype("f2"),
    ],
)
def test_run_accepts_varied_encodings_paths_and_array_formats(cli, convert):
    Path("my files").mkdir()
    for name, text in (("a model.mlir", LAYER), ("a plan.toml", LAYER_PLAN)):
        Path("my files", name).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    np.savez_compressed("my files/in put.npz", x=convert(X), weight=convert(WEIGHT))
    assert cli(
        "run 'my files/a model.mlir' --plan 'my files/a plan.toml' "
        "--inputs 'my files/in put.npz' -o 'my files/out put.npz' -q"
    ) == (0, "", "")
    np.testing.assert_array_equal(np.load("my files/out put.npz")["result0"], Y)


def test_bf16_is_preserved_in_safetensors_and_widened_in_npz(cli):
    Path("m.mlir").write_text(LAYER.replace("f32", "bf16"))
    x, weight = (a.astype(ml_dtypes.bfloat16) for a in (X % 3, WEIGHT))
    save_file({"x": x, "weight": weight}, "in.safetensors")
    for name, load, dtype in (("o.safetensors", load_file, x.dtype), ("o.npz", np.load, "f4")):
        assert cli(f"{RUN} --inputs in.safetensors -o {name}").status == 0
        assert load(name)["result0"].dtype == dtype
        np.testing.assert_array_equal(load(name)["result0"].astype("f4"), -(X % 3 @ WEIGHT))


def test_random_indices_are_seeded_and_in_bounds(cli):
    Path("m.mlir").write_text(LOOKUP)
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        assert cli(f"run m.mlir --seed {seed} -o {name}.npz").status == 0
    a, b, c = (np.load(f"{name}.npz")["result0"].tolist() for name in "abc")
    assert a == b != c
    assert len(set(a)) == 3


def test_uneven_spmd_shards_are_keyed_by_device(cli):
    Path("m.mlir").write_text(GATHER)
    np.savez("in.npz", **{"arg0.0": [1], "arg0.1": [2, 3]})
    assert cli("run m.mlir --spmd --grid 2 --inputs in.npz -o out.npz").status == 0
    assert {key: array.tolist() for key, array in np.load("out.npz").items()} == {
        "result0": [[1, 2, 3], [1, 2, 3]],
        "result1.0": [1],
        "result1.1": [2, 3],
    }


@pytest.mark.parametrize(
    "stage, op",
    [("annotated", "shard.shard"), ("partitioned", "shard.all_reduce"), ("mpi", "mpi.")],
)
def test_compile_emits_requested_stage(cli, stage, op):
    status, out, _ = cli(f"compile m.mlir --plan p.toml --emit {stage}")
    assert (status, op in out) == (0, True)
    assert cli(f"compile m.mlir --plan p.toml --emit {stage} -o out.mlir") == (0, "", "")
    assert Path("out.mlir").read_text() == out


def test_failed_run_preserves_existing_output(cli):
    Path("m.mlir").write_text(LOOKUP)
    Path("out.npz").write_text("earlier")
    np.savez("in.npz", ids=np.full(40, 3), table=np.zeros(3))
    status, _, err = cli("run m.mlir --inputs in.npz -o out.npz")
    assert (status, err.count("\n")) == (1, 1)
    assert err.startswith("error: m.mlir:") and "out of bounds" in err
    assert Path("out.npz").read_text() == "earlier"


def test_program_runs_without_cost_estimate(cli):
    Path("m.mlir").write_text(LAYER.replace("  return", "  cf.br ^last\n^last:\n  return"))
    assert cli("run m.mlir --inputs in.npz -o out.npz").status == 0
    np.testing.assert_array_equal(np.load("out.npz")["result0"], Y)


@pytest.mark.parametrize(
    "body, message",
    [
        (
            "func.call @main(%n) : (index) -> tensor<?xf32>",
            "m.mlir:1: func.func: calls nest too deeply; the limit",
        ),
        ("tensor.empty(%n) : tensor<?xf32>", "m.mlir:2: tensor.empty: .* is too large"),
    ],
)
def test_resource_exhaustion_prints_one_line_error(cli, body, message):
    Path("m.mlir").write_text(
        f"func.func @main(%n: index) -> tensor<?xf32> {{\n%y = {body}\nreturn %y : tensor<?xf32>}}"
    )
    np.savez("in.npz", n=[2**62])
    status, _, err = cli("run m.mlir --spmd --inputs in.npz")
    assert status == 1
    assert re.fullmatch(f"error: {message}.*\n", err)


@pytest.mark.parametrize("name", ["out.npz", "out.safetensors"])
def test_failed_write_leaves_directory_unchanged(cli_argv, name):
    Path(name).write_text("earlier")
    original_files = set(os.listdir())
    limited_argv = ["sh", "-c", 'ulimit -f 0; exec "$@"', "sh", *cli_argv(f"{RUN} -o {name}")]
    process = subprocess.run(limited_argv, capture_output=True, text=True)
    assert (process.returncode, process.stderr.count("\n")) == (1, 1), process.stderr
    assert process.stderr.startswith(f"error: {name}: cannot be written")
    assert (Path(name).read_text(), set(os.listdir())) == ("earlier", original_files)


def test_help_does_not_import_heavy_dependencies():
    source = f"""
import contextlib, sys
from xdsl_shard.cli import main
for argv in [["--help"], *([name, "--help"] for name in {list(COMMANDS)})]:
    with contextlib.suppress(SystemExit):
        main(argv)
assert not {{"xdsl", "numpy", "mpi4py", "llvmlite", "rich"}} & set(sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert (process.stderr, process.stdout.count("usage: ")) == ("", 1 + len(COMMANDS))


def test_progress_is_shown_on_tty_after_delay(monkeypatch):
    monkeypatch.setattr(progress, "_UPDATE_INTERVAL_SECONDS", 0.001)
    controller_fd, terminal_fd = os.openpty()
    with open(terminal_fd, "w") as stream, open(controller_fd, "rb", buffering=0) as reader:
        monkeypatch.setattr(sys, "stderr", stream)
        with progress.show_progress("compiling"):
            assert b"compiling... " in reader.read(100)


def test_simulator_rejects_mpi_ops_and_suggests_backend(cli):
    assert cli("compile m.mlir --plan p.toml --emit mpi -o lowered.mlir")[0] == 0
    status, _, err = cli("run lowered.mlir --spmd --grid 2")
    assert status == 2
    assert "the simulator cannot run `mpi` ops; pass --backend mpi" in err
