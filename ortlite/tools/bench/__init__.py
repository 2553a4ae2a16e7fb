"""Timing beside other engines, for `ortlite bench` and the benchmarks. Nothing here is public."""
