"""Detects from environment variables that `mpiexec` or `srun` started this process as a rank."""

import os

from xdsl_shard.runtime.supervisor import LAUNCHER_FD_VARIABLE, RANK_VARIABLES

_MPIEXEC_VARIABLES = (
    "OMPI_COMM_WORLD_RANK",
    "MPI_LOCALRANKID",
    "PALS_RANKID",
    LAUNCHER_FD_VARIABLE,
)
"""Set by Open MPI, Hydra, PALS and `launch`, and never by Slurm."""

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MPI_LOCALNRANKS", "PALS_LOCAL_SIZE")

_FIRST_RESERVED_STEP_ID = 0xFFFFFFF0
"""Slurm's IDs for batch scripts and for the shell of `salloc` are above this."""


def count_launched_ranks() -> int:
    """Return a lower bound on the job's rank count, or 0 if this process is not a rank."""
    if any(name in os.environ for name in _MPIEXEC_VARIABLES):
        task_count = 1  # Slurm's variables describe the step that runs the launcher's daemons.
    elif _is_slurm_shell():
        return 0
    else:
        # `sbatch` sets SLURM_PROCID and SLURM_NTASKS too. Only `srun` sets the step's variables.
        task_count = _read_integer("SLURM_STEP_NUM_TASKS")
        if task_count < 2 and not any(name in os.environ for name in RANK_VARIABLES):
            return 0
    rank = max(map(_read_integer, (*RANK_VARIABLES, "PALS_RANKID")))
    return max(task_count, rank + 1, *map(_read_integer, _SIZE_VARIABLES))


def _is_slurm_shell() -> bool:
    """Return True in the shell of `salloc` or `srun --pty`, which is itself a task of a step."""
    if _read_integer("SLURM_STEP_ID") >= _FIRST_RESERVED_STEP_ID:
        return True
    # The tasks of an `srun` in that shell inherit SLURM_PTY_PORT, but have no terminal.
    return "SLURM_PTY_PORT" in os.environ and (
        _read_integer("SLURM_STEP_NUM_TASKS") == 1 or any(map(os.isatty, range(3)))
    )


def _read_integer(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0
