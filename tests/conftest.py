import contextlib
import gc
import os
import shutil
import tempfile
from pathlib import Path

import hypothesis
import jax
import pytest

from tests import low_precision
from tests.compilations import compilations
from tests.pretrained import stand_ins

# These files train every method on the same tasks. A worker takes a run of neighbouring tests, so
# side by side they trace and compile each method once.
_SHARING_CODE = (
    "release/test_short_runs.py",
    "methods/test_contract.py",
    "methods/test_wiring.py",
    "training/test_checkpoints.py",
    "methods/test_pure.py",
    "training/test_devices.py",
    "test_accelerators.py",
)


def _configure(**settings):
    """Sets options of JAX for this process, and through the environment for its children."""
    for name, value in settings.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


# Compiling takes most of the tests' time, and their programs are too small to need optimising.
_configure(jax_disable_most_optimizations=True, jax_traceback_in_locations_limit=0)
_XLA_FLAGS = ["--xla_cpu_parallel_codegen_split_count=1"]
if jax.__version_info__ < (0, 11):  # XLA's older code generator is three times as fast.
    _XLA_FLAGS.append("--xla_cpu_use_fusion_emitters=false")
# Workers and children inherit the flags. Repeating them would change the keys of the cache.
if _XLA_FLAGS[0] not in os.environ.get("XLA_FLAGS", ""):
    os.environ["XLA_FLAGS"] = " ".join([*_XLA_FLAGS, os.environ.get("XLA_FLAGS", "")])

# Each worker and each child would otherwise reserve three quarters of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# No test reaches the Hugging Face Hub. The fixture `hub` stands in for it.
os.environ["HF_HUB_OFFLINE"] = "1"

# The same examples on every run, so that a failure repeats tomorrow.
hypothesis.settings.register_profile(
    "jaxcl", derandomize=True, database=None, deadline=None, max_examples=20
)
hypothesis.settings.load_profile("jaxcl")


def pytest_addoption(parser):
    parser.addoption("--emulate", choices=low_precision.DEVICES, help="Compute like this device.")
    parser.addoption(
        "--emulate-only", default=",".join(low_precision.PARTS), help="The parts to emulate."
    )


def pytest_configure(config):
    if device := config.getoption("--emulate"):
        low_precision.emulate(device, config.getoption("--emulate-only").split(","))
    # The run has one compilation cache, which its workers and their children inherit.
    if not jax.config.values["jax_compilation_cache_dir"]:
        folder = tempfile.mkdtemp(prefix="jaxcl-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
        _configure(jax_compilation_cache_dir=folder)
    _configure(jax_persistent_cache_min_compile_time_secs=0)


def pytest_collection_modifyitems(items):
    places = {Path(__file__).parent / name: place for place, name in enumerate(_SHARING_CODE)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


def pytest_sessionfinish():
    gc.freeze()  # Otherwise pytest and Python each search JAX's caches for garbage as they exit.


@pytest.fixture(autouse=True, scope="session")
def _cache_outside_the_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """A cache of the Hub's, in which tiny models have the names of the real ones."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", tmp_path_factory.mktemp("hub"))
    for name, sample in stand_ins.MODELS.items():
        stand_ins.publish(name, sample)


@pytest.fixture
def cpu_precision(pytestconfig):
    """Gives all products full precision, for a comparison with figures that a CPU recorded."""
    # A CPU has it anyway, and under another setting would share no compiled code with other tests.
    is_exact = jax.default_backend() == "cpu" and not pytestconfig.getoption("--emulate")
    with contextlib.nullcontext() if is_exact else jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def not_emulated(pytestconfig):
    """For a test that compares what a subprocess computes with what this process does."""
    if pytestconfig.getoption("--emulate"):
        pytest.skip("Emulation does not reach a subprocess, which would round differently.")


@pytest.fixture
def upgraded_jax():
    """Turns on the implementations of remat and of custom derivatives that JAX has announced."""
    flags = {"jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3"}
    before = {name: value for name, value in jax.config.values.items() if name in flags}
    for name in before:
        jax.config.update(name, True)
    yield
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.fixture(scope="session")
def _new_programs():
    with compilations() as names:
        yield names


@pytest.fixture(autouse=True)
def _room_for_compiled_code(_new_programs):
    """Each compiled program holds memory maps, and XLA crashes at Linux's limit of 65,530."""
    maps = Path("/proc/self/maps")
    if len(_new_programs) < 50 or not maps.exists():  # Reading them takes longer than most tests.
        return
    _new_programs.clear()
    if maps.read_bytes().count(b"\n") > 50_000:
        jax.clear_caches()
        gc.collect()
