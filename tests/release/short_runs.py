"""Short seeded runs of every method, reduced to a few numbers each.

`python -m tests.release.short_runs FILE` records them.
"""

import json
import sys
from pathlib import Path

import optax

from jaxcl import methods
from tests import resumable
from tests.common import init_params
from tests.methods.test_contract import learn, setting

NETWORKS = ("mlp", "conv")


def short_run(name, network):
    """Three tasks on the MLP, or two on the convolutional network."""
    method = resumable.RUNS[name][0]
    if network == "mlp":
        start, outcome = init_params(), resumable.run(name)
    else:
        start, outcome = setting(name, network)[2], learn(name, network)[1]
    tasks = range(len(outcome.accuracy[-1]))
    served = [method.task_params(outcome.state, outcome.params, task) for task in tasks]
    report = method.report(outcome.state)
    return {
        "accuracy": outcome.accuracy,
        "steps": outcome.steps,
        "bytes": [report.predict_bytes, report.learn_bytes],
        "regimes": report.diagnostics.get("regimes"),
        "distances": [float(optax.tree.norm(optax.tree.sub(params, start))) for params in served],
    }


def write_one_entry_a_line(path, sections):
    def lines(entries):
        pairs = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        return "{\n" + ",\n".join(pairs) + "\n }"

    body = ",\n".join(f" {json.dumps(name)}: {lines(part)}" for name, part in sections.items())
    with Path(path).open("x", encoding="utf-8") as file:
        file.write("{\n" + body + "\n}\n")


if __name__ == "__main__":
    runs = {net: {name: short_run(name, net) for name in methods.METHODS} for net in NETWORKS}
    write_one_entry_a_line(sys.argv[1], runs)
