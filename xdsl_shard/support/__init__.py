"""Files, CPU and memory limits, and garbage collection. Nothing here depends on IR."""
