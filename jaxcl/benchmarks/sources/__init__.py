"""Reads the benchmarks' data sets as uint8 arrays, from the files in which they are published."""

from jaxcl.benchmarks.sources.dataset import Dataset, Examples
from jaxcl.benchmarks.sources.loading import load_dataset

__all__ = ["Dataset", "Examples", "load_dataset"]
