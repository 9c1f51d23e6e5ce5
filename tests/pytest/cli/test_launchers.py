"""Detection of MPI ranks from the launcher's environment variables."""

import os
import subprocess

import pytest

from xdsl_shard.runtime.launch import build_mpiexec_command
from xdsl_shard.runtime.launcher_detection import count_launched_ranks

SBATCH = "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0"
SRUN = f"{SBATCH} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4"
SALLOC_SHELL = f"{SBATCH} SLURM_STEP_ID=4294967290 SLURM_PTY_PORT=40000"


@pytest.fixture
def set_variables(monkeypatch):
    def set_assignments(assignments):
        for assignment in assignments.split():
            monkeypatch.setenv(*assignment.split("="))

    return set_assignments


@pytest.mark.parametrize(
    "assignments, expected_count",
    [
        ("", 0),
        ("PMI_RANK=0 PMI_SIZE=3", 3),
        ("PMI_ID=0 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2", 2),
        ("PMI_ID=5 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1", 6),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1", 1),
        ("PMIX_RANK=1", 2),
        ("SLURM_JOB_ID=7 SLURM_NTASKS=4", 0),
        (SBATCH, 0),
        (SALLOC_SHELL, 0),
        (SRUN, 4),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=1", 0),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0", 1),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0 SLURM_PTY_PORT=40000", 0),
        (f"{SALLOC_SHELL} {SRUN}", 4),
        (f"{SALLOC_SHELL} MPI_LOCALRANKID=0 PMI_RANK=0 PMI_SIZE=2", 2),
    ],
)
def test_rank_count_is_read_from_environment(
    set_variables, monkeypatch, assignments, expected_count
):
    monkeypatch.setattr(os, "isatty", lambda _: False)
    set_variables(assignments)
    assert count_launched_ranks() == expected_count


def test_shell_of_srun_pty_is_not_a_rank(set_variables, monkeypatch):
    monkeypatch.setattr(os, "isatty", lambda _: True)
    set_variables(f"{SRUN} SLURM_PTY_PORT=40000")
    assert count_launched_ranks() == 0


@pytest.mark.parametrize("name", ["run", "check"])
def test_multiple_ranks_require_explicit_backend(cli, cli_error, set_variables, name):
    set_variables("PMI_RANK=0 PMI_SIZE=2")
    assert "pass --backend mpi" in cli_error(f"{name} m.mlir --plan p.toml")
    assert cli(f"{name} m.mlir --plan p.toml --backend sim").status == 0
    set_variables("PMI_SIZE=1")
    assert cli(f"{name} m.mlir --plan p.toml").status == 0


def test_ranks_under_pmi_port_form_one_job(cli_argv):
    mpiexec, *options = build_mpiexec_command(2)
    if "-launcher" not in options:
        pytest.skip("-pmi-port is an option of MPICH's mpiexec")
    launcher = [mpiexec, "-pmi-port", *options, *cli_argv("run m.mlir --plan p.toml --backend mpi")]
    process = subprocess.run(launcher, capture_output=True, text=True, timeout=60)
    assert (process.returncode, process.stdout.count("result0")) == (0, 1), process.stderr


def test_launcher_of_another_mpi_is_rejected(cli_argv, set_variables):
    set_variables("PALS_RANKID=0 PALS_LOCAL_SIZE=2")
    process = subprocess.run(cli_argv("run m.mlir --backend mpi"), capture_output=True, timeout=60)
    assert process.returncode == 2 and b"MPI_COMM_WORLD has size 1" in process.stderr
