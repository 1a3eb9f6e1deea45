"""Collects the curvature and the probes of what is kept, and caches what takes long."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

import jaxcl
from jaxcl._utils.files import write_text
from jaxcl._utils.pytrees import leaves_by_path, replace_leaves
from jaxcl.pretrained import LanguageModel
from jaxcl.tuning import kept, rows
from jaxcl.tuning.kept import Kept, Source

# In a tuned model's folder: the curvature of what its tunes have taught.
TAUGHT = "jaxcl_curvature.npz"


class Protection(NamedTuple):
    """What `limit_forgetting` is given."""

    curvature: jaxcl.Curvature
    probes: list[jaxcl.Probe]
    limits: list[float]


def digest(*values: Any) -> str:
    """Identifies JSON data, and the files that it names by their content."""

    def content(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    text = json.dumps([jaxcl.__version__, values], default=content)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _masking(field: str) -> Callable[[rows.Rows], rows.Rows]:
    return lambda batch: rows.Rows(getattr(batch, field), None, None, None)


def add_curvature(
    model: LanguageModel, batches: Sequence[rows.Rows], previous: jaxcl.Curvature | None
) -> jaxcl.Curvature:
    """Adds some text to the curvature of the blocks' matrices. All else stays frozen."""
    options: Any = {"likelihood": "categorical", "layers": "blocks/*/kernel", "previous": previous}
    # The collector takes several gradients of its first batch, so that is a single row.
    batches = [rows.Rows(*(array[:1] for array in batches[0])), *batches]
    return jaxcl.collect_curvature(
        jax.random.key(0), rows.logits, model, batches, input_mask=_masking("is_real"), **options
    )


def read_taught(model: LanguageModel) -> jaxcl.Curvature | None:
    """Returns the curvature that an earlier tune has left in the model's folder."""
    return jaxcl.load(path, params=model) if (path := model.folder / TAUGHT).exists() else None


def _collect(
    model: LanguageModel, sources: Sequence[Source], previous: jaxcl.Curvature | None, folder: Path
) -> tuple[list[Kept], jaxcl.Curvature]:
    """Samples the sources and adds their curvature, unless `folder` has the results."""
    with contextlib.suppress(OSError, ValueError):  # What is absent or damaged is made again.
        samples = [
            Kept(*([rows.Example(*map(np.array, example)) for example in part] for part in parts))
            for parts in json.loads((folder / "samples.json").read_bytes())
        ]
        return samples, jaxcl.load(folder / "curvature.npz", params=model)
    samples = [kept.sample(model, source) for source in sources]
    for one in samples:
        previous = add_curvature(model, rows.batches(model, one.curvature), previous)
    assert previous is not None
    with contextlib.suppress(OSError):  # A full or read-only cache only costs time.
        write_text(folder / "samples.json", json.dumps(samples, default=np.ndarray.tolist))
        jaxcl.save(folder / "curvature.npz", previous, with_params=False)
    return samples, previous


def collect_kept(
    model: LanguageModel, files: Sequence[Source], workdir: Path
) -> tuple[list[tuple[str, Kept]], jaxcl.Curvature]:
    """Returns the named examples of the model's own sources and then the files', and the curvature.

    The model's own are cached by its files' checksums. The user's stay in `workdir`.
    """
    own, taught = kept.own_sources(model), [*model.folder.glob(TAUGHT)]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxcl", "samples").expanduser()
    folder = cache / digest(model.origin.digests, taught)
    samples, curvature = _collect(model, own, read_taught(model), folder)
    if files:
        more, curvature = _collect(model, files, curvature, workdir)
        samples += more
    return [(x.name, one) for x, one in zip([*own, *files], samples, strict=True)], curvature


def protect(
    model: LanguageModel,
    curvature: jaxcl.Curvature,
    batches: Sequence[Sequence[rows.Rows]],
    limits: Sequence[float],
) -> Protection:
    """Records a probe on each list of batches. A model with adapters is limited in those."""
    if nnx.state(model, nnx.LoRAParam):
        extension = curvature, rows.logits, model, batches[0][0]
        curvature, _ = jaxcl.extend_protection(*extension, trainable="*/lora_?")
    # Training donates only its own copy of the weights, so these need none.
    weights: Mapping[str, jax.Array] = leaves_by_path(nnx.state(model))
    curvature, probes = (
        curvature.replace(reference={p: weights[p] for p in curvature.reference}),
        [],
    )
    for own in batches:
        probe = jaxcl.collect_probe(rows.logits, model, own, input_mask=_masking("is_scored"))
        probes.append(probe.replace(params=replace_leaves(probe.params, weights)))
    return Protection(curvature, probes, list(limits))
