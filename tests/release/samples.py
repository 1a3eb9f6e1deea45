"""Writes a sample of everything that users store, with what this version makes of it.

`python -m tests.release.samples FOLDER` writes them. It uses only public names, so that it runs
with any version of jaxcl.
"""

import contextlib
import json
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization

import jaxcl
from jaxcl import cli, runs
from tests import resumable

TOKENS = np.array([1, 2, 2, 5])
LABELS = np.arange(160) % 4
FEATURES = np.float32(np.random.default_rng(0).normal(size=(160, 8)) + 6 * np.eye(8)[LABELS])
_SHAPES = {
    **dict.fromkeys(("hidden", "left_out", "odd", "merged"), (8, 8)),
    **dict.fromkeys(("bias", "scale", "token", "unused"), (8,)),
    **dict.fromkeys(("table", "tied"), (10, 8)),
    **dict.fromkeys(("a", "merged_a"), (8, 2)),
    **dict.fromkeys(("b", "merged_b"), (2, 8)),
}
_RNG = np.random.default_rng(1)
STEPS = {name: np.float32(_RNG.normal(size=shape) / 100) for name, shape in _SHAPES.items()}
PARAMS = {name: jnp.asarray(step * (0 if name == "b" else 30)) for name, step in STEPS.items()}
# Each run's flags, apart from the options of its method. Those were the defaults of their day.
RUNS = {
    "lmsp": ["--method=lmsp", "--epochs=5"],
    "lrfr": ["--method=lrfr", "--epochs=5"],
    "kl_budget": ["--method=kl_budget", "--scenario=classes", "--epochs=5"],
    "gpm": ["--method=gpm", "--scenario=permute", "--epochs=40"],
}


def model(params, tokens):
    """Uses its parameters in as many different ways as it has."""
    x = params["table"][tokens] + params["tied"][tokens]
    x = jnp.tanh(x @ params["hidden"] + x @ params["a"] @ params["b"] + params["bias"])
    x = x @ (params["merged"] + params["merged_a"] @ params["merged_b"]) * params["scale"]
    x = x @ params["left_out"] + x @ jnp.sin(params["odd"])
    return jnp.concatenate([x, params["token"][None]]) @ params["tied"].T


def protections():
    layers = ["table", "tied", "hidden", "a", "b", "merged", "merged_a"]
    moments = jaxcl.collect_moments(model, PARAMS, [TOKENS], layers=layers)
    subspaces = jaxcl.principal_subspaces(moments, energy=1.0, previous=None)
    trainable = ["table", "hidden", "a", "b", "bias"]
    extended, _ = jaxcl.extend_protection(subspaces, model, PARAMS, TOKENS, trainable=trainable)
    return {
        "moments": moments,
        "sketches": jaxcl.collect_moments(model, PARAMS, [TOKENS], sketch_rank=6, normalize=True),
        "subspaces": subspaces,
        "extended": extended,
        "curvature": jaxcl.collect_curvature(
            jax.random.key(0),
            model,
            PARAMS,
            [TOKENS],
            rank=4,
            layers=layers,
            diagonal="bias",
            likelihood="categorical",
            previous=None,
        ),
    }


def optimizer(protection):
    if isinstance(protection, jaxcl.Curvature):
        return jaxcl.limit_forgetting(protection, max_estimated_kl=1e-6)
    if isinstance(protection, jaxcl.Moments):
        return jaxcl.project_to_null_space(jaxcl.null_spaces(protection, max_rank=4, previous=None))
    return jaxcl.constrain(jaxcl.project_gradients(protection, frozen="merged"), optax.sgd(1.0))


def start(protection):
    """The parameters from which to train. `extend_protection` has projected the adapter's A."""
    leaf = protection.layout.by_path["a"]
    is_extended = leaf.reason == "is an adapter's input factor"
    return {**PARAMS, "a": protection.project(leaf, PARAMS["a"])} if is_extended else PARAMS


def describe(protection, state):
    """Each parameter's policy, and the norm of its protected step."""
    updates, _ = jax.jit(optimizer(protection).update)(STEPS, state, start(protection))
    return {
        leaf.path: [leaf.policy.name, float(jnp.linalg.norm(updates[leaf.path]))]
        for leaf in protection.layout.leaves
    }


def command(name):
    """Writes the data into the current folder, and returns the command of one run."""
    np.savez("data.npz", x=FEATURES, y=LABELS)
    width = 8 if name == "gpm" else 1
    return [
        "run",
        "--dataset=data.npz",
        "--tasks=2",
        f"--config.protocol.width={width}",
        *RUNS[name],
    ]


def logits(folder):
    trained = runs.load(folder)
    return [trained.logits(FEATURES[:4], task=task).tolist() for task in range(2)]


def stop_within_the_last_task(number, progress):
    if resumable.is_within(progress, task=3):
        raise KeyboardInterrupt


def write_samples(folder):
    folder.mkdir()
    expected = {}
    for name, protection in protections().items():
        state = optimizer(protection).init(start(protection))
        jaxcl.save(folder / f"{name}.npz", protection)
        (folder / f"{name}.msgpack").write_bytes(serialization.to_bytes(state))
        expected[name] = describe(protection, state)
    for name in RUNS:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            assert cli.main(command(name)) == 0
            (workdir,) = Path("runs").glob("*/seed0")
            extras = shutil.ignore_patterns("0001-*", "*.png", "*.jsonl", ".lock")
            expected[name] = logits(shutil.copytree(workdir, folder / workdir, ignore=extras))
    with contextlib.suppress(KeyboardInterrupt):
        resumable.run("kl_budget", folder / "checkpoints", on_note=stop_within_the_last_task)
    for older in folder.glob("checkpoints/*-after-*"):
        shutil.rmtree(older)
    (folder / "checkpoints" / ".lock").unlink(missing_ok=True)
    for marker in folder.rglob("commit_success.txt"):
        marker.write_text("")  # Orbax notes the writer's path there, and only needs the file.
    (folder / "expected.json").write_text(json.dumps(expected) + "\n", encoding="utf-8")


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        write_samples(Path(sys.argv[1]).absolute())
