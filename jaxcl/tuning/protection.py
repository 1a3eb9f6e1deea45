"""Collects the curvature and the probes of what is kept, and caches what takes long."""

import contextlib
import json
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
from jaxcl.tuning import kept, rows, taught
from jaxcl.tuning.cache import cached, examples_from
from jaxcl.tuning.kept import Kept, Source

# A rival token's logit costs little under the estimate of a confident prediction. So what earlier
# tunes taught gets this weight beside the model's own text.
_TAUGHT_WEIGHT = 100


class Protection(NamedTuple):
    """What `limit_forgetting` is given."""

    curvature: jaxcl.Curvature
    probes: list[jaxcl.Probe]
    limits: list[float]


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


def _collect(
    model: LanguageModel, sources: Sequence[Source], previous: jaxcl.Curvature | None, folder: Path
) -> tuple[list[Kept], jaxcl.Curvature]:
    """Samples the sources and adds their curvature, unless `folder` has the results."""
    with contextlib.suppress(OSError, ValueError):  # What is absent or damaged is made again.
        stored = json.loads((folder / "samples.json").read_bytes())
        samples = [Kept(*map(examples_from, parts)) for parts in stored]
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
    own, earlier = kept.own_sources(model), taught.read_curvature(model)
    if earlier:
        layers = earlier.layers.items()
        earlier = earlier.replace(
            layers={p: x._replace(trace=_TAUGHT_WEIGHT * x.trace) for p, x in layers}
        )
    identity = jaxcl.__version__, model.origin.digests, [*model.folder.glob(taught.FILE_NAME)]
    samples, curvature = _collect(model, own, earlier, cached("samples", *identity))
    if files:
        more, curvature = _collect(model, files, curvature, workdir)
        samples += more
    named = map(Source.by_probe, [*own, *files], samples)
    return [pair for pairs in named for pair in pairs], curvature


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
