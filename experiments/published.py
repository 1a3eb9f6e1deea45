"""The LMSP paper's figures beyond its main table. jaxcl did not measure them."""

from collections.abc import Mapping

from jaxcl.benchmarks.published_scores import LMSP_BENCHMARKS, Score, by_benchmark

# The paper's Table 3: the gain over GPM on each task when it is learnt.
FORWARD_TRANSFER: Mapping[str, Mapping[str, float]] = by_benchmark(
    LMSP_BENCHMARKS,
    trgp=(0.18, 2.01, 1.98, 2.36),
    cuber=(0.80, 2.79, 1.96, 3.13),
    lmsp=(0.92, 2.89, 2.43, 2.79),
)

# The paper's Table 4: training time over GPM's. LMSP is at rank 25, and at rank 5 with one anchor.
RELATIVE_TIME: Mapping[str, Mapping[str, float]] = by_benchmark(
    LMSP_BENCHMARKS,
    owm=(None, 2.41, None, None),
    ewc=(1.49, 1.76, 1.52, 1.22),
    hat=(1.23, 1.62, 1.47, 0.91),
    agem=(2.57, 3.48, 2.41, 1.79),
    er=(1.34, 1.49, 1.40, 0.82),
    gpm=(1.0, 1.0, 1.0, 1.0),
    trgp=(1.37, 1.65, 1.21, 1.34),
    cuber=(1.52, 1.86, 1.55, 1.61),
    lmsp=(0.52, 0.46, 0.67, 0.33),
    lmsp_rank_5=(0.37, 0.24, 0.42, 0.18),
)

# The paper's Figures 1 and 2, as {option: {value: score}}. They end in its Permuted MNIST row.
ABLATIONS: Mapping[str, Mapping[int | str, Score]] = {
    "rank": {
        5: Score(96.43, -1.07),
        10: Score(96.49, -0.87),
        15: Score(96.86, -0.47),
        20: Score(97.03, -0.18),
        25: Score(97.48, 0.16),
    },
    "anchors": {
        5: Score(95.56, -1.42),
        10: Score(96.24, -0.32),
        15: Score(96.91, 0.07),
        20: Score(97.34, -0.12),
        25: Score(97.48, 0.16),
    },
    "kernel": {
        "uniform": Score(97.45, 0.10),
        "triangular": Score(97.45, 0.11),
        "cosine": Score(97.45, 0.11),
        "epanechnikov": Score(97.46, 0.10),
        "gaussian": Score(97.48, 0.16),
    },
}
