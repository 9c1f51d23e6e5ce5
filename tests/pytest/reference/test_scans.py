import numpy as np

from xdsl_shard.reference.accumulation import scan_rows


def test_long_f64_scan_of_empty_shard_is_empty():
    assert scan_rows(np.add, np.zeros((100, 0))).shape == (100, 0)
