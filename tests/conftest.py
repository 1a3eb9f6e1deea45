import gc
import os
from pathlib import Path

import hypothesis
import jax
import pytest

# Compiling takes most of the tests' time, and their programs are too small to need optimising.
jax.config.update("jax_disable_most_optimizations", True)
_XLA_FLAGS = ["--xla_cpu_parallel_codegen_split_count=1"]
if jax.__version_info__ < (0, 11):  # XLA's older code generator is three times as fast.
    _XLA_FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join([*_XLA_FLAGS, os.environ.get("XLA_FLAGS", "")])
# OpenBLAS's threads busy-wait for each other, which is ten times slower when workers share cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# The same examples on every run, so that a failure repeats tomorrow.
hypothesis.settings.register_profile(
    "jaxcl", derandomize=True, database=None, deadline=None, max_examples=20
)
hypothesis.settings.load_profile("jaxcl")


@pytest.fixture(autouse=True, scope="session")
def _cache_outside_the_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _room_for_compiled_code():
    """Each compiled program holds memory maps, and XLA crashes at Linux's limit of 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()
