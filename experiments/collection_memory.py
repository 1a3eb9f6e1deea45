"""Measures the peak memory of collecting moments, with each case in its own process.

python -m experiments.collection_memory
"""

import multiprocessing
import resource
import sys
import time
from collections.abc import Sequence

import flax.linen as nn
import jax
import numpy as np
from absl import app

import jaxcl
from jaxcl.reporting.cells import markdown_table

_BATCH = 250
_CONVOLUTIONS = nn.Sequential([nn.Conv(64, (3, 3)), nn.relu, nn.Conv(64, (3, 3))])
# name: the model, the shape of an example, and the number of examples.
CASES = {
    "Two convolutions, 1,000 images": (_CONVOLUTIONS, (32, 32, 3), 1000),
    "Two convolutions, 10,000 images": (_CONVOLUTIONS, (32, 32, 3), 10_000),
    "A dense layer of 4,096 × 4,096, 10,000 rows": (nn.Dense(4096), (4096,), 10_000),
}


def measure(name: str) -> list[str]:
    """Collects and decomposes one case, on random data that is made as it is needed."""
    model, shape, count = CASES[name]
    rng, started = np.random.default_rng(0), time.perf_counter()
    params = model.init(jax.random.key(0), np.zeros((1, *shape), np.float32))
    batches = (rng.standard_normal((_BATCH, *shape), np.float32) for _ in range(count // _BATCH))
    moments = jaxcl.collect_moments(model.apply, params, batches)
    collecting = _peak_gigabytes()
    jax.block_until_ready(jaxcl.principal_subspaces(moments, energy=0.9, previous=None))
    return [name, collecting, _peak_gigabytes(), f"{time.perf_counter() - started:.0f}"]


def _peak_gigabytes() -> str:
    unit = 1 if sys.platform == "darwin" else 1024
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9:.2f}"


def main(argv: Sequence[str]) -> None:
    """Prints a row for each case."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = pool.map(measure, CASES, chunksize=1)
    print(markdown_table(["Case", "GB to collect", "GB with the rule", "Seconds"], rows))


if __name__ == "__main__":
    app.run(main)
