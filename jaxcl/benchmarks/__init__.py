"""Defines what a run trains on: the papers' protocols, and those for your own data."""

from jaxcl._data.dataset import Dataset
from jaxcl._data.user.reading import make_dataset, read_dataset
from jaxcl._networks.convolution import convolve
from jaxcl._scenarios.scenario import Stream
from jaxcl.benchmarks.streams import make_stream

__all__ = ["Dataset", "Stream", "convolve", "make_dataset", "make_stream", "read_dataset"]
