"""The defaults that the command and the presets choose."""

import numpy as np
import pytest

from jaxcl import methods
from jaxcl.benchmarks.protocols import BENCHMARKS, SCENARIOS
from jaxcl.cli.arguments import parse_run
from jaxcl.runs.preparation import build_method
from jaxcl.runs.settings import get_config
from tests.common import KEY, WIDTH, init_params, make_task


@pytest.mark.parametrize(
    "flags",
    [
        ["--benchmark=split_mnist"],
        ["--benchmark=split_cifar10"],
        ["--dataset=a.npz", "--scenario=classes"],
        ["--dataset=a.npz", "--dataset=b.npz", "--scenario=domains"],
    ],
    ids=" ".join,
)
def test_without_a_task_id_the_default_method_needs_none_and_keeps_no_examples(flags):
    request = parse_run(flags)
    assert request.values.method == "gpm"
    assert not build_method("gpm", request.config.method.to_dict()).needs_task_id


@pytest.mark.parametrize(
    ("flags", "method"),
    [
        ([], "lmsp"),
        (["--dataset=a.npz"], "trgp"),
        (["--dataset=a.npz", "--scenario=permute"], "lmsp"),
        (["--benchmark=cifar100_10"], "lrfr"),
    ],
)
def test_with_a_task_id_the_default_method_suits_the_tasks(flags, method):
    assert parse_run(flags).values.method == method


def test_a_method_from_a_flag_or_a_file_replaces_the_default(tmp_path):
    (tmp_path / "a.toml").write_text('method = "er"')
    for flag in ("--method=er", f"--config={tmp_path / 'a.toml'}"):
        assert parse_run(["--benchmark=split_mnist", flag]).values.method == "er"


@pytest.mark.parametrize("benchmark", [*BENCHMARKS, *SCENARIOS.values()])
def test_lmsp_has_the_papers_size_only_in_the_presets_that_ask_for_it(benchmark):
    def size(preset):
        options = get_config(benchmark, "lmsp", preset=preset).method
        return options.anchors * options.rank * np.dtype(options.candidate_dtype).itemsize

    assert size("paper") == size("large") == 25 * 25 * 4 > 6 * size("tuned")


def test_the_large_lmsp_does_not_take_what_was_tuned_for_a_whitened_q():
    options = get_config("cifar100_quick", "lmsp", preset="large").method
    assert (options.whiten, options.cut, options.scaling_rate) == (False, 0.25, (4.0,))


@pytest.mark.parametrize("benchmark", ["cifar100_10", "cifar100_20", "tiny_imagenet_25"])
def test_lrfrs_paper_preset_has_the_penalty_of_a_summed_loss(benchmark):
    options = get_config(benchmark, "lrfr", preset="paper").method
    method = methods.lrfr(sparsity=options.sparsity, summed_loss=options.summed_loss)
    params, task = init_params(), make_task(0, np.eye(WIDTH, dtype=np.float32))
    plan = method.before_task(KEY, method.init(params, task), params, task).plan
    penalty = method.step.penalty(plan, methods.Variables(params, None), None)
    norms = np.linalg.norm(params["hidden"], axis=0).sum()
    assert penalty == pytest.approx(0.1 / task.size * norms, rel=1e-5)


@pytest.mark.parametrize(
    ("benchmark", "scale"), [("cifar100_split", "small"), ("cifar100_quick", "full")]
)
def test_no_epoch_of_a_reduced_cifar_100_ends_on_a_few_images(benchmark, scale):
    protocol = get_config(benchmark, "gpm", scale=scale).protocol
    assert round(5000 * (1 - protocol.validation_share)) % protocol.batch_size == 0
