"""Static analyses of IR: call graph, captures, effects, liveness, shapes and uniformity."""
