import pytest


@pytest.fixture(params=[1, 3])
def thread_counts(request, set_target):
    """
    Run the test with 1 and 3 threads, with a threshold low enough to parallelize small kernels.
    """
    set_target(thread_count=request.param, work_per_thread=100)
