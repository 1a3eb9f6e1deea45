"""Class-incremental and domain-incremental tasks, and accuracy without the task id."""

import jax
import numpy as np
import pytest

from jaxcl import methods
from jaxcl._scenarios.holdout import split_rows
from jaxcl.benchmarks import make_dataset, make_stream
from jaxcl.runs.preparation import prepare_run
from jaxcl.runs.settings import get_config
from jaxcl.training import Schedule, learn_tasks
from tests.common import KEY
from tests.made_up import write_dataset

LABELS = np.arange(240) % 6
NOISE = np.random.default_rng(0).normal(size=(240, 8))
FEATURES = NOISE + 8 * np.eye(8)[LABELS]
SCHEDULE = Schedule(epochs=5, batch_size=8, learning_rate=0.1)


def stream_of(features=FEATURES, **options):
    options = {"scenario": "classes", "tasks": 3, "width": 1, **options}
    return make_stream(make_dataset(features, LABELS), **options)


def learn(method, stream, **options):
    return learn_tasks(KEY, method, stream.params, stream.tasks, schedule=SCHEDULE, **options)


def test_old_tasks_are_scored_among_all_classes_seen_so_far():
    # Every task has the same two clusters, so only a leak of the id could tell the tasks apart.
    outcome = learn(methods.finetune(), stream_of(NOISE + 8 * np.eye(8)[LABELS % 2]))
    assert outcome.accuracy == [[100], [0, 100], [0, 0, 100]]
    assert not outcome.needs_task_id


@pytest.mark.parametrize(
    "method",
    [methods.gpm(), methods.kl_budget()],
    ids=["gpm", "kl_budget"],
)
def test_no_method_tells_apart_tasks_that_have_the_same_inputs(method):
    inputs = np.tile(FEATURES[LABELS < 2], (2, 1))
    labels = np.concatenate([LABELS[LABELS < 2], LABELS[LABELS < 2] + 2])
    data = make_dataset(inputs, labels, inputs, labels)
    first, last = learn(method, make_stream(data, scenario="classes", tasks=2, width=1)).accuracy
    assert first[0] > 95
    assert sum(last) <= 100


def test_classes_that_are_still_to_come_are_never_predicted():
    stream = stream_of()
    for index, make_data in enumerate(stream.tasks):
        train, test, _ = make_data()
        assert set(train.labels) == set(test.labels) == {2 * index, 2 * index + 1}
        logits = np.asarray(jax.jit(test.apply_fn)(stream.params, test.inputs))
        assert (logits > -1e20).sum(axis=1).tolist() == [2 * index + 2] * test.size


@pytest.mark.parametrize(
    "method", [methods.er(capacity=60), methods.multitask()], ids=["er", "all"]
)
def test_old_examples_keep_the_old_classes(method):
    assert min(learn(method, stream_of()).accuracy[-1]) > 85


def test_a_method_that_needs_the_id_is_refused_unless_it_is_allowed():
    with pytest.raises(ValueError, match="allow_task_id=True"):
        learn(methods.separate(), stream_of(), on_progress=pytest.fail)
    assert learn(methods.separate(), stream_of(), allow_task_id=True).needs_task_id
    assert learn(methods.finetune(), stream_of(scenario="split", tasks=2)).needs_task_id


def test_the_seed_orders_the_classes_only_on_request():
    def order(**options):
        stream = stream_of(**options)
        for train, test, _ in (make_data() for make_data in stream.tasks):
            for part in (train, test):
                named = np.array(stream.scenario.classes)[part.labels]
                np.testing.assert_array_equal(named, part.inputs.argmax(axis=1))
        return stream.scenario.classes

    assert order(seed=1) == tuple(range(6))
    assert order(seed=1, shuffle_classes=True) == order(seed=1, shuffle_classes=True)
    assert len({order(seed=seed, shuffle_classes=True) for seed in range(3)}) == 3


def test_domains_share_one_model_and_one_normalisation():
    datasets = [make_dataset(x, LABELS, x, LABELS) for x in (FEATURES, FEATURES + 2)]
    stream = make_stream(datasets, scenario="domains", width=1)
    first, second = (make_data().evaluation for make_data in stream.tasks)
    assert first.apply_fn == second.apply_fn
    assert second.inputs.mean() - first.inputs.mean() == pytest.approx(2)
    mean = 255 * np.array(stream.scenario.model.normalization.mean)
    np.testing.assert_allclose(mean, FEATURES.mean(axis=0) + 1, rtol=1e-5)
    for options, cause in [
        ({"scenario": "domains", "tasks": 3}, "2 domains make 2 tasks, not 3"),
        ({"scenario": "classes"}, "takes one data set, got 2"),
    ]:
        with pytest.raises(ValueError, match=cause):
            make_stream(datasets, **options)


@pytest.mark.parametrize(("name", "data"), [("split_mnist", "mnist"), ("split_cifar10", "cifar10")])
def test_the_named_benchmarks_have_five_pairs_of_classes_and_one_head(name, data, tmp_path):
    write_dataset(data, tmp_path, train_per_class=2, test_per_class=1)
    config = get_config(name, "gpm")
    config.protocol.width = 2
    run = prepare_run(name, "gpm", config, seed=0, data_dir=tmp_path)
    assert not run.identity["needs_task_id"]
    assert run.identity["test_statistics"] != "batch"
    assert run.stream.params["params"]["head"]["kernel"].shape[1:] == (10,)
    pairs = [sorted(make_data().evaluation.labels) for make_data in run.stream.tasks]
    assert pairs == np.arange(10).reshape(5, 2).tolist()
    task = run.stream.tasks[0]().train
    for other in methods.METHODS.keys() - {"hat"}:  # It needs a head for each task.
        method = methods.METHODS[other](**get_config(name, other).method)
        jax.eval_shape(method.init, run.stream.params, task)
    with pytest.raises(ValueError, match=r"method must be told the task.*gpm.*--allow_task_id"):
        prepare_run(name, "trgp", get_config(name, "trgp"), seed=0, data_dir=tmp_path / "unread")


@pytest.mark.parametrize("limit", [0, 8])
def test_no_class_is_lost_to_validation_or_to_a_limit(limit):
    labels = np.repeat([0, 1, 2], [18, 1, 1])
    for seed in range(30):
        order = np.random.default_rng(seed).permutation(20)
        held, train = split_rows(order, labels, held_out=4, limit=limit, name="It")
        assert set(labels[train]) == {0, 1, 2}
        assert (len(held), len({*held, *train})) == (4, limit or 20)
        if set(labels[order[4 : limit or None]]) == {0, 1, 2}:
            np.testing.assert_array_equal([*held, *train], order[: limit or None])


def test_too_few_examples_for_all_classes_are_refused_unless_they_were_limited():
    with pytest.raises(ValueError, match=r"train on all of its 3 classes. Give it more"):
        split_rows(np.arange(3), np.arange(3), held_out=1, name="It")
    with pytest.warns(UserWarning, match="Raise max_images"):
        split_rows(np.arange(9), np.arange(9) % 3, held_out=1, limit=3, name="It")


@pytest.mark.parametrize("scenario", ["split", "classes", "permute"])
def test_a_rare_class_is_trained_on_in_every_scenario(scenario):
    data = make_dataset(NOISE[:14], np.arange(14) >= 12)
    for seed in range(25):
        stream = make_stream(data, scenario=scenario, tasks=1, seed=seed, width=1)
        assert 1 in stream.tasks[0]().train.labels


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_images": 1}, "Task 1 has too few examples: 1, .* Raise max_images"),
        ({"tasks": 7}, "6 classes make at most --tasks=6"),
        ({"scenario": "permute", "tasks": 10**9}, "tasks must be at most 10,000"),
        ({"width": 10**6}, "the network would take .* Lower its width"),
    ],
)
def test_a_limit_is_refused_at_once(options, cause):
    with pytest.raises(ValueError, match=cause):
        stream_of(**options)


@pytest.mark.parametrize("name", ["split_mnist", "split_cifar10", "own_classes"])
def test_kl_budget_keeps_its_likelihood_where_new_classes_share_a_head(name):
    assert get_config(name, "kl_budget").method.likelihood == "categorical"
