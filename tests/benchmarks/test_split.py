"""The convolutional benchmarks, on made-up files."""

import dataclasses
from contextlib import nullcontext

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcl import methods
from jaxcl._data.published.loading import load_dataset
from jaxcl._networks.architectures import AlexNet, PreActivationResNet, ReducedResNet
from jaxcl._networks.layers import Conv, Heads, Norm, cross_entropy
from jaxcl._scenarios.builders import split_stream
from jaxcl._scenarios.scenario import Keys
from jaxcl._scenarios.split import Batch, Classifier, crop_and_flip
from jaxcl.benchmarks.presets import PRESETS
from jaxcl.benchmarks.protocols import BENCHMARKS
from jaxcl.methods.task_statistics import Probe, task_layout
from jaxcl.runs.preparation import prepare_run
from jaxcl.runs.settings import get_config, scale_of
from jaxcl.training import Schedule, learn_tasks
from jaxcl.training.optimizers import Rates
from jaxcl.training.problem import Problem
from tests.common import KEY, run_epoch, unrounded
from tests.made_up import write_dataset

NAMES = [name for name, each in BENCHMARKS.items() if each.builder is split_stream]


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for name in {name for benchmark in NAMES for name in BENCHMARKS[benchmark].datasets}:
        write_dataset(name, folder, train_per_class=2, test_per_class=1)
    return folder


@pytest.mark.parametrize(
    ("network", "size", "head_inputs", "count"),
    [
        (AlexNet(10, 10), 32, 2048, 3072 + 73_728 + 131_072 + 2**21 + 2**22 + 204_800 + 2 * 4544),
        (ReducedResNet(5, 10), 32, 640, None),
        (ReducedResNet(20, 5, stem_stride=2), 84, 1440, None),
        (PreActivationResNet(10, 10), 32, 512, 11_218_340),
        (PreActivationResNet(25, 8, shortcut="plain"), 64, 512, 11_269_640),
    ],
)
def test_the_networks_have_the_published_sizes(network, size, head_inputs, count):
    params = jax.eval_shape(network.init, KEY, jnp.zeros((2, size, size, 3)), 0)["params"]
    assert params["head"]["kernel"].shape[1] == head_inputs
    if count is None:
        assert sum(leaf.ndim == 4 for leaf in jax.tree.leaves(params)) == 20
    else:
        assert sum(leaf.size for leaf in jax.tree.leaves(params)) == count


def test_augmentation_shifts_by_up_to_four_pixels_and_mirrors():
    picture = np.zeros((2000, 32, 32, 1), np.uint8)
    picture[:, 10, 5] = 255
    augmented = crop_and_flip(KEY, Batch(picture, None)).images
    _, rows, columns, _ = np.nonzero(np.asarray(augmented))
    assert (augmented.dtype, len(rows), set(rows)) == (np.uint8, 2000, set(range(6, 15)))
    assert set(columns) == {*range(1, 10), *range(22, 31)}


def stream(benchmark, data_dir, *, seed=0, network=None, **settings):
    chosen = BENCHMARKS[benchmark]
    design = chosen.design._replace(network=network or chosen.design.network)
    make = dataclasses.replace(chosen, design=design).stream
    defaults = {"evaluate_on": "test", "validation_share": 0.0, "max_images": 0, "width": 4}
    datasets = [load_dataset(name, data_dir) for name in chosen.datasets]
    made = make(Keys(seed, KEY, KEY), datasets, **{**defaults, **settings})
    return made.params, made.tasks


class Tiny(nn.Module):
    tasks: int
    classes: int
    width: int

    @nn.compact
    def __call__(self, x, task):
        x = Norm(running=True, name="norm")(Conv(self.width, 4, 16, name="conv")(x))
        x = nn.Dropout(0.2, deterministic=not self.has_rng("dropout"))(nn.relu(x))
        x = nn.relu(nn.Dense(32, name="dense")(x.mean(axis=(1, 2))))
        return Heads(self.tasks, self.classes, name="head")(x, task)


def test_a_task_holds_its_own_classes_and_validation_is_held_out(data_dir):
    _, tasks = stream(
        "mini_imagenet", data_dir, seed=37, network=Tiny, tasks=2, validation_share=0.2
    )
    data, (train, _, validation) = load_dataset("mini_imagenet", data_dir), tasks[1]()
    assert (train.size, validation.size, train.inputs.images.dtype) == (8, 2, np.uint8)
    classes = dict(zip(map(np.ndarray.tobytes, data.train.images), data.train.labels, strict=True))
    for part in (train, validation):
        found = [classes.pop(image.tobytes()) for image in np.asarray(part.inputs.images)]
        np.testing.assert_array_equal(found, np.array([91, 81, 82, 89, 18])[part.labels])
    with pytest.raises(ValueError, match="at most --tasks=20"):
        stream("mini_imagenet", data_dir, tasks=21)


def five_datasets_run(data_dir, **protocol):
    config = get_config("five_datasets", "finetune")
    config.protocol.update({"width": 2, **protocol})
    return prepare_run("five_datasets", "finetune", config, seed=0, data_dir=data_dir)


def test_five_datasets_leaves_out_a_data_set_only_when_asked_and_records_it(data_dir, tmp_path):
    for folder in data_dir.iterdir():
        if folder.name != "svhn":
            (tmp_path / folder.name).symlink_to(folder)
    with pytest.raises(FileNotFoundError, match=r"add svhn to --config\.protocol\.without"):
        five_datasets_run(tmp_path)
    whole, run = five_datasets_run(data_dir), five_datasets_run(tmp_path, without="svhn")
    assert run.identity["config"]["protocol"]["without"] == "svhn"
    assert "SVHN" not in run.identity["data_source"]
    for ours, index in zip(range(len(run.stream.tasks)), (0, 1, 3, 4), strict=True):
        tasks = run.stream.tasks[ours]().evaluation, whole.stream.tasks[index]().evaluation
        images = [sorted(map(np.ndarray.tobytes, task.inputs.images)) for task in tasks]
        assert images[0] == images[1]
        assert tasks[0].apply_fn.normalizations[ours] == tasks[1].apply_fn.normalizations[index]
    config = get_config("five_datasets", "gpm")
    config.protocol.without = "svhn"
    assert scale_of("five_datasets", "gpm", config) == "custom"


def test_without_takes_several_names_and_refuses_wrong_ones(data_dir):
    run = five_datasets_run(data_dir, without="cifar10, fashion_mnist", tasks=4)
    assert [make().train.inputs.images.shape[1:] for make in run.stream.tasks] == [(32, 32, 3)] * 2
    with pytest.raises(ValueError, match="Unknown data set 'SVHN'; choose from cifar10, mnist"):
        five_datasets_run(data_dir, without="SVHN")
    with pytest.raises(ValueError, match="leaves none"):
        five_datasets_run(data_dir, without="cifar10", tasks=1)


def test_adns_has_its_authors_rates_and_ten_times_those_at_the_small_scale():
    full, small = (get_config("cifar100_10", "adns", scale=scale) for scale in ("full", "small"))
    for config, rate, epochs in ((full, 2e-4, 10), (small, 2e-3, 1)):
        assert config.protocol.learning_rate == pytest.approx(rate)
        assert config.protocol.head_learning_rate == pytest.approx(10 * rate)
        assert config.method.head_learning_rate == config.protocol.head_learning_rate
        assert (config.method.head_epochs, config.method.tasks) == (epochs, 10)


def test_grey_digits_are_padded_with_black_and_repeated(data_dir):
    digits = np.asarray(
        stream("five_datasets", data_dir, network=Tiny, tasks=2)[1][1]().train.inputs.images
    )
    assert digits.shape == (20, 32, 32, 3)
    assert digits.sum() == digits[:, 2:-2, 2:-2, 0].sum() * 3 > 0


def in_both_presets(benchmark, name):
    """Most methods have the same options in both, and are then returned once."""
    tuned, paper = (get_config(benchmark, name, preset=p).method.to_dict() for p in PRESETS[:2])
    return [methods.METHODS[name](**o) for o in ([paper] if paper == tuned else [paper, tuned])]


def full_run(benchmark, data_dir):
    name = "lrfr" if BENCHMARKS[benchmark].test_statistics == "running" else "gpm"
    config = get_config(benchmark, name)
    return prepare_run(benchmark, name, config, seed=0, data_dir=data_dir), config


@pytest.mark.slow
@pytest.mark.parametrize("benchmark", NAMES)
def test_each_full_preset_builds_and_suits_every_method(benchmark, data_dir):
    run, config = full_run(benchmark, data_dir)
    assert (run.identity["scale"], len(run.stream.tasks)) == ("full", config.protocol.tasks)
    assert run.identity["needs_task_id"]
    assert run.identity["test_statistics"] == (
        "running" if "batch_stats" in run.stream.params else "batch"
    )
    assert "not the official" in run.identity["data_source"]
    assert run.identity["unofficial_size"]
    task = run.stream.tasks[-1]().train.take(jnp.arange(2))
    for name in methods.METHODS:
        for method in in_both_presets(benchmark, name):
            if name != "hat":  # Its `init` compiles the network, so the next test tries it.
                jax.eval_shape(method.init, run.stream.params, task)


@pytest.mark.slow
@pytest.mark.parametrize("benchmark", ["cifar100_split", "five_datasets", "tiny_imagenet_25"])
def test_each_network_takes_a_step_at_full_size(benchmark, data_dir):
    run, _ = full_run(benchmark, data_dir)
    task = run.stream.tasks[-1]().train.take(jnp.arange(2))
    is_refused = benchmark != "cifar100_split"
    with pytest.raises(ValueError, match="plain chain") if is_refused else nullcontext():
        in_both_presets(benchmark, "hat")[0].init(run.stream.params, task)
    state = run.method.before_task(
        KEY, run.method.init(run.stream.params, task), run.stream.params, task
    )
    variables = methods.Variables(run.stream.params, state.extra)
    problem = Problem.start(
        run.method.step, task, state.plan, variables, run.schedule.optimizer_settings
    )
    rates = run.schedule.rates(task=0, stage=0, epoch=0)
    problem, loss = run_epoch(problem, batch_size=2, rates=rates)
    heads = [
        params["params"]["head"]["kernel"]
        for params in (problem.variables.params, run.stream.params)
    ]
    assert np.isfinite(loss)
    assert np.flatnonzero(np.any(heads[0] != heads[1], axis=(1, 2))) == [len(run.stream.tasks) - 1]


def test_a_changed_protocol_is_not_labelled_as_published():
    config = get_config("cifar100_10", "lrfr", scale="small")
    assert (scale_of("cifar100_10", "lrfr", config), config.protocol.shortcut) == ("small", "plain")
    config.protocol.epochs += 1
    assert scale_of("cifar100_10", "lrfr", config) == "custom"


def test_lrfr_runs_twenty_five_tasks(data_dir):
    count = 25
    params, tasks = stream("tiny_imagenet_25", data_dir, network=Tiny, tasks=count)
    units = [["params/conv/kernel", "params/norm/scale", "params/norm/bias"]]
    method = methods.lrfr(energy=1.0, ranking="norm_scales", units=units)
    schedule = Schedule(epochs=1, batch_size=16, learning_rate=0.01, optimizer="adam")
    outcome = learn_tasks(KEY, method, params, tasks, schedule=schedule)
    assert [len(row) for row in outcome.accuracy] == list(range(1, count + 1))
    assert outcome.accuracy[-1][-2] == outcome.accuracy[-2][-1]
    assert (
        len(method.report(outcome.state).diagnostics["null_sizes"]["params/conv/kernel"]) == count
    )


class Unrounded(Tiny):
    def __call__(self, *args, **options):
        return unrounded(super().__call__)(*args, **options)


def test_with_dropout_and_running_statistics_all_ways_to_step_agree_and_hold_them(data_dir):
    params, tasks = stream("cifar100_10", data_dir, network=Unrounded, tasks=2)
    method, schedule = methods.gpm(energy=0.9), Schedule(epochs=1, batch_size=10, learning_rate=0.1)
    first = learn_tasks(KEY, method, params, tasks[:1], schedule=schedule)
    fast, plain = (
        learn_tasks(KEY, method, params, tasks, schedule=schedule, fast=f) for f in (True, False)
    )
    chex.assert_trees_all_close(fast.params, plain.params, atol=1e-5)
    assert not np.array_equal(first.params["batch_stats"]["norm"]["mean"], 0)
    chex.assert_trees_all_equal(plain.params["batch_stats"], first.params["batch_stats"])

    task = tasks[1]().train
    assert list(task_layout(params, task).tables) == ["params/head/kernel"]
    problem = Problem.start(method.step, task, None, methods.Variables(params, None))
    scanned, single = (
        run_epoch(problem, batch_size=10, rates=Rates(0.1, 0.1, 0.1), looped=looped)[0]
        for looped in (True, False)
    )
    chex.assert_trees_all_close(scanned.variables, single.variables, atol=1e-5)


def test_alexnets_matrices_have_the_published_sizes_and_all_layers_their_gradients():
    model = Classifier(AlexNet(2, 10), BENCHMARKS["cifar100_split"].design.normalizations * 2)
    batch = Batch(np.zeros((125, 32, 32, 3), np.uint8), np.zeros(125, np.int32))
    task = methods.Task(model, cross_entropy, batch, batch.task)
    samples = get_config("cifar100_split", "cuber").method.samples
    arguments = Probe(task, samples), jax.eval_shape(model.init, KEY, batch)
    layers = jax.eval_shape(Probe.samples, *arguments).layers
    deltas = jax.eval_shape(Probe.gradients, *arguments).outputs
    sizes = [(20_184, 48), (14_400, 576), (2500, 512), (125, 1024), (125, 2048)]
    assert [rows.shape for rows in layers.values()] == sizes
    assert {path: d.shape[0] for path, d in deltas.items()} == {
        p: r.shape[0] for p, r in layers.items()
    }


def test_the_gradient_that_picks_regimes_is_that_of_the_whole_batch(data_dir):
    params, tasks = stream("cifar100_10", data_dir, network=Unrounded, tasks=2)
    task = tasks[0]().train
    probe, gradients = Probe(task, (2, 20)), jax.jit(jax.grad(task.loss))(params)
    assert len(jax.eval_shape(probe.samples, params).layers["params/conv/kernel"]) == 2 * 4
    for name in ("conv", "dense"):
        expected = gradients["params"][name]["kernel"]
        ours = probe.gradients(params).weights[f"params/{name}/kernel"].reshape(expected.shape)
        np.testing.assert_allclose(ours, expected, atol=1e-6)


def test_lrfr_keeps_old_logits_under_running_statistics_or_refuses(data_dir):
    params, tasks = stream("cifar100_10", data_dir, network=Tiny, tasks=2, max_images=3)
    tasks = [
        lambda make=make: make()._replace(train=make().train.replace(augment=None))
        for make in tasks
    ]
    units, old = [["params/conv/kernel", "params/norm/scale", "params/norm/bias"]], tasks[0]().train
    method = methods.lrfr(energy=1.0, units=units)
    schedule = Schedule(epochs=3, batch_size=3, learning_rate=0.01, optimizer="adam")
    first, both = (learn_tasks(KEY, method, params, tasks[:n], schedule=schedule) for n in (1, 2))
    before, after, shared = (
        old.apply_fn(served, old.inputs)
        for served in (
            *(method.task_params(o.state, o.params, 0) for o in (first, both)),
            both.params,
        )
    )
    np.testing.assert_allclose(after, before, atol=1e-4)
    assert abs(shared - before).max() > 1e-2
    with pytest.raises(ValueError, match="running statistics needs norm_layers='per_task'"):
        methods.lrfr(units=units, norm_layers="frozen").init(params, old)
