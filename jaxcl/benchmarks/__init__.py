"""Data, networks and protocols of the benchmarks, and the function that runs one."""
