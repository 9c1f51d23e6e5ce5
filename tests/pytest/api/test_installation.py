"""Installation of the package into a fresh virtual environment. Downloads its dependencies."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PASSES = (
    'shard-annotate{plan="mlp/tp.toml"},sharding-propagation,shard-partition,shard-simplify,'
    "convert-shard-to-mpi,canonicalize"
)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_extends_upstream_xdsl_opt(source, tmp_path):
    examples_directory = shutil.copytree(ROOT / "examples", tmp_path / "examples")

    def run_command(program, *arguments):
        command = [tmp_path / "venv/bin" / program, *arguments]
        process = subprocess.run(command, cwd=examples_directory, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return process.stdout

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run_command("pip", "wheel", "--no-deps", ROOT)
        (package,) = examples_directory.glob("*.whl")
    run_command("pip", "install", "--no-compile", package, "./custom_op")

    assert str(tmp_path) in run_command(
        "python", "-c", "import xdsl_shard; print(xdsl_shard.__file__)"
    )
    lowered = run_command("xdsl-opt", "mlp/model.mlir", "-p", PASSES)
    assert "mpi.allreduce" in lowered and "shard.all_reduce" not in lowered
    report = run_command(
        "xdsl-shard", "check", "custom_op/model.mlir", "--plan", "custom_op/rows.toml"
    )
    assert report.endswith("ok\n")
