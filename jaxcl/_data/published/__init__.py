"""Reads the benchmarks' data sets from the files that their publishers distribute."""
