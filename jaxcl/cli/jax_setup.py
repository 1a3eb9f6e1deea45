"""Configures JAX for a command: its devices, its processes and its compilation cache."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxcl._utils.devices import AXIS
from jaxcl.errors import JaxclWarning

# JAX looks at every entry when it adds one, so a large cache is a slow one.
_MAX_CACHE_BYTES = 2**27


class Cluster(NamedTuple):
    """The arguments of `jax.distributed.initialize`. If all are None, JAX detects them."""

    coordinator: str | None = None
    processes: int | None = None
    process_id: int | None = None


@contextlib.contextmanager
def on_all_devices(cluster: Cluster | None) -> Iterator[None]:
    """Sets a data-parallel mesh over this host's devices, or over those of the whole cluster."""
    if cluster is not None:
        # That service would catch and ignore a SIGTERM that comes before training starts.
        jax.config.update("jax_enable_preemption_service", False)
    if cluster == Cluster():
        jax.distributed.initialize()
        # Under Slurm, JAX gives a process only one GPU, even if it has the host to itself.
        is_alone = os.getenv("SLURM_STEP_NUM_NODES") == os.getenv("SLURM_NTASKS", "")
        if is_alone and not os.getenv("JAX_LOCAL_DEVICE_IDS"):
            for platform in ("cuda", "rocm"):
                jax.config.update(f"jax_{platform}_visible_devices", "all")
    elif cluster is not None:
        # Without these two, JAX would listen on every interface, and look for a cloud.
        jax.distributed.initialize(
            *cluster,
            coordinator_bind_address=cluster.coordinator,
            cluster_detection_method="deactivate",
        )
    mesh = jax.make_mesh((jax.device_count(),), (AXIS,), axis_types=(jax.sharding.AxisType.Auto,))
    with jax.set_mesh(mesh):
        yield


def add_threads_for_virtual_devices() -> None:
    """Keeps virtual CPU devices from deadlocking, if it is called before JAX has started them.

    XLA has only a thread for each core, and each collective that waits for a device holds one.
    """
    is_forced = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if is_forced or jax.config.values["jax_num_cpu_devices"] > 1:
        os.environ.setdefault("PJRT_NPROC", "32")


def default_cache() -> str:
    """Returns the compilation cache that JAX is configured with, or else one under ~/.cache."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return jax.config.values["jax_compilation_cache_dir"] or f"{home}/jaxcl/compiled"


def _writable_folder(folder: str) -> str | None:
    try:
        (path := Path(folder).expanduser()).mkdir(parents=True, exist_ok=True)
        if not os.access(path, os.W_OK):
            raise PermissionError("It is not writable.")
    except (OSError, RuntimeError) as error:
        JaxclWarning.emit(f"Compiled code cannot be kept in {folder}: {error}")
        return None
    return str(path.absolute())


@contextlib.contextmanager
def caching_in(folder: str | None) -> Iterator[None]:
    """Uses `folder` as JAX's persistent compilation cache, or no cache for None or ""."""
    # Only the first process fills the cache. If it loads a program that the others compile, they
    # can wait for each other for ever, as they do on CPUs under JAX 0.12.
    if jax.process_count() > 1:
        folder = None
    # A run compiles hundreds of programs that each take less than JAX's threshold of a second.
    settings: dict[str, object] = {"jax_persistent_cache_min_compile_time_secs": 0.0}
    # A folder that the user gave to JAX may be remote, and keeps its own size limit.
    if not folder or folder != jax.config.values["jax_compilation_cache_dir"]:
        settings["jax_compilation_cache_dir"] = _writable_folder(folder) if folder else None
        settings["jax_compilation_cache_max_size"] = _MAX_CACHE_BYTES
    before = {name: jax.config.values[name] for name in settings}

    def apply(values: dict[str, object]) -> None:
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    apply(settings)
    try:
        yield
    finally:
        apply(before)
