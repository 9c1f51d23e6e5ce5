"""Tracing of per-device IR into recorded steps, memory planning, and replay."""
