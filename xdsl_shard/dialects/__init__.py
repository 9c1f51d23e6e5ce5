"""The `shard` dialect, extensions to other dialects, and patches to upstream xDSL."""
