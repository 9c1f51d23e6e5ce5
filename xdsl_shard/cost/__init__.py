"""The static cost model: bytes received, peak memory, flops and estimated time."""
