"""Launches MPI ranks on this host, and terminates all if one fails. Never initialises MPI."""

import json
import os
import select
import shutil
import signal
import site
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import NamedTuple

from xdsl_shard.errors import InputError
from xdsl_shard.runtime import supervisor
from xdsl_shard.runtime.launcher_detection import count_launched_ranks
from xdsl_shard.support.cpu import (
    THREAD_VARIABLES,
    count_usable_cores,
    list_usable_cores,
    read_configured_thread_count,
    read_thread_count,
)

MAX_LOCAL_RANKS = 64
"""The maximum rank count for `launch`, unless the host has more cores than this."""

_GRACE_PERIOD_SECONDS = 2.0

_VENDOR_PROBE = (
    "import mpi4py; mpi4py.rc.initialize = False\n"
    "from mpi4py import MPI; print(MPI.get_vendor()[0])"
)


class _ExitReport(NamedTuple):
    rank: int
    status: int
    """The exit status, or the negated signal number."""
    cause: str | None


def under_launcher() -> bool:
    """Return True if a launcher such as `mpiexec` or `srun` started this process as a rank."""
    return count_launched_ranks() > 0


def build_mpiexec_command(rank_count: int) -> list[str]:
    """Return the command for `rank_count` local ranks, with the `mpiexec` of mpi4py's library."""
    if (path := _find_mpiexec()) is None:
        raise InputError(
            "--backend mpi: found no MPI library with an mpiexec; "
            "install one, or run: pip install 'xdsl-shard[mpich]'"
        )
    version = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
    options: list[str] = []
    if "HYDRA" in version:
        options = ["-launcher", "fork", "-hosts", "localhost"]
    elif "Open MPI" in version or "OpenRTE" in version:
        options = ["--oversubscribe", "--allow-run-as-root", "--bind-to", "none"]
        # With more ranks than slots, a waiting rank yields its core instead of spinning.
        options += ["--host", f"localhost:{count_usable_cores()}"]
    return [path, *options, "-n", str(rank_count)]


def _find_mpiexec() -> str | None:
    if "MPI4PY_LIBMPI" not in os.environ:
        # mpi4py prefers a library in Python's prefix, where the MPI wheels install theirs.
        for prefix in map(Path, (sys.prefix, site.getuserbase())):
            if any(prefix.glob("lib/libmpi.*")) and (prefix / "bin/mpiexec").exists():
                return str(prefix / "bin/mpiexec")
    probe = subprocess.run([sys.executable, "-c", _VENDOR_PROBE], capture_output=True, text=True)
    if probe.returncode != 0:
        return None
    # Debian can install several MPI libraries, and distinguishes their launchers by a suffix.
    suffix = probe.stdout.strip().lower().replace(" ", "")
    return shutil.which(f"mpiexec.{suffix}") or shutil.which("mpiexec")


def launch(ranks: int, argv: Sequence[str]) -> int:
    """
    Run the command `argv` on `ranks` ranks, and return the job's exit status.

    The first failure terminates the job and is printed once. No rank outlives this process.
    """
    core_count = len(list_usable_cores())
    if not 1 <= ranks <= (limit := max(MAX_LOCAL_RANKS, core_count)):
        raise InputError(
            f"--backend mpi: cannot start {ranks} ranks; the limit on this host is {limit}. "
            "Use --backend sim, or start the job with your own mpiexec"
        )
    thread_count = read_configured_thread_count() or max(1, count_usable_cores() // ranks)
    thread_environment = {
        name: str(thread_count) for name in THREAD_VARIABLES if not read_thread_count(name)
    }
    command = build_mpiexec_command(ranks)
    sys.stdout.flush()

    # The path of a Unix socket is limited to about 100 bytes.
    parent = None if len(os.fsencode(gettempdir())) < 80 else "/tmp"
    with TemporaryDirectory(dir=parent) as directory, socket.socket(socket.AF_UNIX) as listener:
        address, log_path = Path(directory, "s"), Path(directory, "log")
        listener.bind(str(address))
        listener.listen(ranks)
        with log_path.open("w") as output:
            job = subprocess.Popen(
                [*command, sys.executable, "-IS", supervisor.__file__, address, *argv],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | thread_environment,
                start_new_session=True,
            )
        try:
            status, message = _wait_for_job(job, listener, ranks)
        finally:
            listener.close()
            _reap_job(job)
        if status is None:
            cause = log_path.read_text(errors="replace").strip() or f"exit status {job.returncode}"
            status, message = 1, f"mpiexec failed: {cause}"
    if message:
        print(f"error: {message}", file=sys.stderr)
    return status


def _wait_for_job(
    job: subprocess.Popen[bytes], listener: socket.socket, running_count: int
) -> tuple[int | None, str]:
    """
    Wait until `job` ends or a rank fails. Return the exit status, which is None if `mpiexec` itself
    failed, and the error message.
    """
    channels: list[socket.socket] = []
    exit_reports: list[_ExitReport] = []
    deadline = float("inf")
    with ExitStack() as connections:
        while running_count > 0 and job.poll() is None and time.monotonic() < deadline:
            for ready in select.select([listener, *channels], [], [], 0.1)[0]:
                if ready is listener:
                    channels.append(connections.enter_context(listener.accept()[0]))
                    socket.send_fds(channels[-1], [b"\0"], [0, 1, 2])
                    continue
                channels.remove(ready)
                running_count -= 1
                with ready.makefile() as lines:
                    if not (line := lines.readline()):
                        continue
                report = _ExitReport(*json.loads(line))
                if report.cause is not None or report.status < 0:
                    return max(report.status, 1), _describe_exit(report)
                # The rank called `exit` and printed its own error. Others may be exiting too.
                exit_reports.append(report)
                deadline = min(deadline, time.monotonic() + _GRACE_PERIOD_SECONDS)
    if exit_reports:
        return 2 if exit_reports[0].status == 2 else 1, _describe_exit(
            exit_reports[0]
        ) if running_count else ""
    return 0 if job.wait() == 0 else None, ""


def _describe_exit(report: _ExitReport) -> str:
    if report.cause is not None:
        return f"rank {report.rank}: {report.cause}"
    if report.status > 0:
        return f"rank {report.rank}: exited with status {report.status}"
    hint = "; it may have run out of memory" if -report.status == signal.SIGKILL else ""
    signal_name = signal.strsignal(-report.status)
    return f"rank {report.rank}: killed by signal {-report.status} ({signal_name}){hint}"


def _reap_job(job: subprocess.Popen[bytes]) -> None:
    """Wait for `mpiexec`, which exits once the supervisors are disconnected. Kill it on timeout."""
    for stop in (job.terminate, job.kill):
        with suppress(subprocess.TimeoutExpired):
            job.wait(_GRACE_PERIOD_SECONDS)
        stop()
    job.wait()
