"""Short seeded runs of every method, reduced to a few numbers each.

`python -m tests.release.short_runs FILE` records them.
"""

import sys

import optax

from jaxcl import methods
from tests import resumable
from tests.common import init_params
from tests.methods.test_contract import learn, setting
from tests.release.surface import write_one_entry_a_line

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


if __name__ == "__main__":
    runs = {net: {name: short_run(name, net) for name in methods.METHODS} for net in NETWORKS}
    write_one_entry_a_line(sys.argv[1], runs)
