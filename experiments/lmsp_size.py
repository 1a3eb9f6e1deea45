"""Compares LMSP's default size with the paper's, on a ResNet. Run it with `--scale=small`.

The default was chosen on an MLP and on AlexNet, so this checks it on validation data of a third
network.
"""

from experiments.command import Experiment, Shown, run
from experiments.comparison import MAIN_COLUMNS
from experiments.rows import Row
from jaxcl.reporting.tables import Rows, results_table

_PROTOCOL = {"without": "svhn", "validation_share": 0.2, "evaluate_on": "validation"}
ROWS = {
    "lmsp": Row("lmsp", protocol=_PROTOCOL),
    "lmsp-large": Row("lmsp", "large", protocol=_PROTOCOL),
}


def show(results: Rows) -> Shown:
    """Returns the validation scores and the memory at both sizes."""
    return {"lmsp_size": results_table(results, MAIN_COLUMNS)}


EXPERIMENT = Experiment(("five_datasets",), lambda benchmark: ROWS, show, seeds=(100,))

if __name__ == "__main__":
    run(EXPERIMENT)
