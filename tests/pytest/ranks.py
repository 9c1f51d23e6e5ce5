"""Helpers that run test code on real MPI ranks. Start-up is slow, so batch cases in one call."""

import importlib.util
import inspect
import pickle
import subprocess
import sys
import traceback
from pathlib import Path
from tempfile import TemporaryDirectory

_LAUNCH_SCRIPT = (
    "import sys; from xdsl_shard.runtime.launch import launch\n"
    "sys.exit(launch(int(sys.argv[1]), sys.argv[2:]))"
)


def build_launcher_command(rank_count, *arguments):
    """Return a command that runs `python ARGUMENTS` on each rank. Killing it ends all ranks."""
    return [
        sys.executable,
        "-c",
        _LAUNCH_SCRIPT,
        str(rank_count),
        sys.executable,
        *map(str, arguments),
    ]


def run_script(rank_count, source, timeout=120):
    """Run Python source on each rank, and return the `CompletedProcess` of the job."""
    command = build_launcher_command(rank_count, "-c", source)
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout)


def run_on_ranks(rank_count, function, *arguments, timeout=300):
    """
    Call `function(comm, *arguments)` on each rank, and return the results by rank.

    `function` must be defined at module level. Arguments and results are pickled.
    """
    with TemporaryDirectory() as directory:
        call = (inspect.getfile(inspect.unwrap(function)), function.__name__, arguments)
        Path(directory, "call").write_bytes(pickle.dumps(call))
        command = build_launcher_command(rank_count, __file__, directory)
        job = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
        print(job.stdout, end="")
        assert job.returncode == 0, job.stderr
        print(job.stderr, end="", file=sys.stderr)
        return [pickle.loads(Path(directory, str(rank)).read_bytes()) for rank in range(rank_count)]


def _run_pickled_call(directory):
    from mpi4py import MPI

    from xdsl_shard.runtime.job import abort

    comm = MPI.COMM_WORLD
    try:
        path, name, arguments = pickle.loads(Path(directory, "call").read_bytes())
        spec = importlib.util.spec_from_file_location(Path(path).stem, path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        result = getattr(module, name)(comm, *arguments)
        Path(directory, str(comm.rank)).write_bytes(pickle.dumps(result))
    except BaseException as error:
        vars(error).pop("__notes__", None)  # xDSL attaches the whole module.
        abort(comm, AssertionError(traceback.format_exc()))


if __name__ == "__main__":
    _run_pickled_call(sys.argv[1])
