"""The results published in the LMSP paper (UAI 2025) and LRFR's slides, not measured by jaxcl."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")

LMSP_BENCHMARKS = ("pmnist", "cifar100_split", "five_datasets", "mini_imagenet")
LRFR_BENCHMARKS = ("cifar100_10", "cifar100_20", "tiny_imagenet_25")


class Score(NamedTuple):
    """The final average accuracy (ACC) and the backward transfer (BWT), in percent."""

    acc: float
    bwt: float | None = None

    def __str__(self) -> str:
        return " / ".join(f"{value:g}" for value in self if value is not None)


def by_benchmark(
    benchmarks: Sequence[str], **rows: Sequence[T | None]
) -> dict[str, Mapping[str, T]]:
    """Turns a table's rows, of one cell per benchmark, into {benchmark: {row: cell}}."""
    return {
        benchmark: {method: cell for method, row in rows.items() if (cell := row[i]) is not None}
        for i, benchmark in enumerate(benchmarks)
    }


# {benchmark: {method: score}}, from the paper's Table 1 and the slides' table.
SCORES: Mapping[str, Mapping[str, Score]] = by_benchmark(
    LMSP_BENCHMARKS,
    multitask=(Score(96.70), Score(79.58), Score(91.54), Score(69.46)),
    owm=(Score(90.71, -1), Score(50.94, -30), None, None),
    ewc=(Score(89.97, -4), Score(68.80, -2), Score(88.64, -4), Score(52.01, -12)),
    hat=(None, Score(72.06, 0), Score(91.32, -1), Score(59.78, -3)),
    agem=(Score(83.56, -14), Score(63.98, -15), Score(84.04, -12), Score(57.24, -12)),
    er=(Score(87.24, -11), Score(71.73, -6), Score(88.31, -4), Score(58.94, -7)),
    gpm=(Score(93.91, -3), Score(72.48, -0.9), Score(91.22, -1), Score(60.41, -0.7)),
    trgp=(Score(96.26, -1.01), Score(74.98, -0.15), Score(92.41, -0.08), Score(64.46, -0.89)),
    cuber=(Score(97.04, -0.11), Score(75.29, 0.14), Score(92.85, -0.13), Score(63.67, 0.11)),
    lmsp=(Score(97.48, 0.16), Score(74.21, 0.94), Score(93.78, 0.07), Score(64.2, 1.55)),
) | by_benchmark(
    LRFR_BENCHMARKS,
    ewc=(Score(70.77, -2.83), Score(71.66, -3.72), Score(52.33, -6.17)),
    mas=(Score(66.93, -4.03), Score(63.84, -6.29), Score(47.96, -7.04)),
    gem=(Score(49.48, 2.77), Score(68.89, -1.2), None),
    agem=(Score(49.57, -1.13), Score(61.91, -6.88), Score(53.32, -7.68)),
    mega=(Score(54.17, -2.19), Score(64.98, -5.13), Score(57.12, -5.90)),
    owm=(Score(68.89, -1.88), Score(68.47, -3.37), Score(49.98, -3.64)),
    gpm=(Score(73.66, -2.20), Score(75.20, -7.58), Score(58.96, -6.96)),
    adam_nscl=(Score(73.77, -1.6), Score(75.95, -3.66), Score(58.28, -6.05)),
    adns=(Score(77.21, -2.32), Score(77.33, -3.25), Score(59.77, -4.58)),
    lrfr=(Score(81.30, 0.11), Score(82.95, -1.37), Score(62.28, -4.05)),
)
