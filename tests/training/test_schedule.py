import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxcl import methods, testing
from jaxcl.training import Schedule, TaskData, learn_tasks
from jaxcl.training.evaluation import evaluate
from jaxcl.training.optimizers import OptimizerSettings, Rates, parameter_group
from jaxcl.training.schedule import Plateau
from tests.common import CLASSES, KEY, WIDTH, init_params, linear_net, make_task, unrounded

TASK = make_task(0, np.eye(WIDTH, dtype=np.float32))


def test_rates_follow_the_task_the_stage_and_the_milestones():
    schedule = Schedule(
        epochs=9,
        batch_size=1,
        learning_rate=8.0,
        later_learning_rate=4.0,
        head_learning_rate=16.0,
        milestones=(3, 6),
    )
    weights = [schedule.rates(task=0, stage=0, epoch=epoch).weights for epoch in range(8)]
    assert weights == [8, 8, 8, 4, 4, 4, 2, 2]
    assert schedule.rates(task=1, stage=0, epoch=3) == (2, 8, 2)
    assert schedule.rates(task=1, stage=1, epoch=0, plateaus=1) == (4, 8, 4)


def test_each_kind_of_parameter_has_its_rate_and_heads_have_no_decay():
    params = {"conv": 1.0, "norm": 1.0, "head": 1.0}
    optimizer = OptimizerSettings("sgd", 0.5, ("heads", "norms")).at(Rates(1.0, 10.0, 100.0))
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    assert updates == {"conv": -1.5, "norm": -150, "head": -10}
    ours, adam = OptimizerSettings("adam").at(Rates(0.1, 0.1, 0.1)), optax.adam(0.1)
    assert ours.update(params, ours.init(params))[0] == adam.update(params, adam.init(params))[0]


def _injected_adam(rate):
    return optax.inject_hyperparams(optax.adam)(rate)


def _decayed(params):
    return {"hidden": True, "head": False}


@pytest.mark.parametrize(
    ("settings", "equivalent"),
    [
        ({"optimizer": "momentum"}, lambda rate: optax.sgd(rate, momentum=0.9)),
        (
            {"optimizer": "adamw", "weight_decay": 0.5},
            lambda rate: optax.adamw(rate, weight_decay=0.5, mask=_decayed),
        ),
        ({"optimizer": optax.rmsprop}, optax.rmsprop),
        ({"optimizer": _injected_adam}, optax.adam),
    ],
    ids=["momentum", "adamw", "function", "injected"],
)
def test_a_schedule_takes_the_steps_of_its_optax_optimizer(settings, equivalent):
    schedule = Schedule(
        epochs=4, batch_size=TASK.size, learning_rate=0.02, milestones=(2,), **settings
    )
    # The loop sums in a shuffled order, and a model that rounds would magnify the difference.
    task, params = TASK.replace(apply_fn=unrounded(TASK.apply_fn)), init_params()
    tasks = [lambda: TaskData(task, task)]
    outcome = learn_tasks(KEY, methods.finetune(), params, tasks, schedule=schedule)

    optimizer = equivalent(optax.piecewise_constant_schedule(0.02, {2: 0.5}))

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(task.loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for _ in range(4):
        params, state = step(params, state)
    chex.assert_trees_all_close(outcome.params, params, atol=1e-5)


@pytest.mark.parametrize("optimizer", ["momentum", "adamw", optax.lion])
@pytest.mark.parametrize("name", ["gpm", "trgp", "adam_nscl"])
def test_old_outputs_stay_under_any_optimizer(name, optimizer):
    method, basis = methods.METHODS[name](energy=1.0), np.eye(WIDTH, dtype=np.float32)
    old, new = (make_task(i, basis[:, 3 * i : 3 * i + 4], apply_fn=linear_net) for i in range(2))
    schedule = Schedule(
        epochs=2, batch_size=16, learning_rate=0.01, optimizer=optimizer, weight_decay=0.1
    )
    tasks = [lambda: TaskData(old, old), lambda: TaskData(new, new)]
    first, both = (
        learn_tasks(KEY, method, init_params(), tasks[:count], schedule=schedule)
        for count in (1, 2)
    )
    before, after = (method.task_params(run.state, run.params, 0) for run in (first, both))
    testing.assert_outputs_unchanged(linear_net, before, after, old.inputs)
    assert new.loss(method.task_params(both.state, both.params, 1)) < new.loss(before)


def test_an_optimizer_that_already_has_its_rate_is_refused():
    with pytest.raises(ValueError, match="function of the learning rate"):
        Schedule(epochs=1, batch_size=1, learning_rate=0.1, optimizer=optax.adam(1e-3))


def test_the_patience_is_refilled_by_a_new_low_and_by_a_plateau():
    plateau, counts = Plateau(), []
    for epoch, loss in enumerate([5, 6, 4, 4, 4, 7, 7, 3]):
        plateau = plateau.after(loss, epoch, patience=2)
        counts.append(plateau.plateaus)
    assert (counts, plateau.best) == ([0, 0, 0, 0, 1, 1, 2, 2], 7)


def test_a_task_stops_at_the_floor_with_its_best_parameters():
    wrong = TASK.replace(labels=(TASK.labels + 1) % CLASSES)  # Its loss rises in every epoch.

    def learn(validation=wrong, **settings):
        schedule = Schedule(batch_size=16, learning_rate=0.4, **settings)
        tasks = [lambda: TaskData(TASK, TASK, validation)]
        return learn_tasks(KEY, methods.finetune(), init_params(), tasks, schedule=schedule)

    stopped = learn(epochs=99, patience=2, min_learning_rate=0.06)
    assert stopped.steps == (1 + 3 * 2) * 4
    np.testing.assert_array_equal(stopped.params["head"], learn(epochs=1).params["head"])
    with pytest.raises(ValueError, match="needs validation"):
        learn(None, epochs=1, patience=1)


def test_evaluation_weighs_a_short_batch_by_its_size():
    params = init_params()
    loss, accuracy = evaluate(KEY, params, TASK, batch_size=50)
    assert loss == pytest.approx(float(TASK.loss(params)))
    assert accuracy == 100 * jnp.mean(TASK.apply_fn(params, TASK.inputs).argmax(1) == TASK.labels)


@pytest.mark.parametrize(
    "setting", [{"optimizer": "lion"}, {"milestones": (0,)}, {"divisor": 0.5}, {"patience": -1}]
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        Schedule(epochs=1, batch_size=1, learning_rate=0.1, **setting)


def test_heads_and_norm_layers_are_known_by_how_their_names_end():
    paths = [
        "multihead_attn/q/kernel",
        "normalizer/w",
        "lm_head/kernel",
        "heads/0",
        "BatchNorm_0/scale",
    ]
    assert list(map(parameter_group, paths)) == ["weights", "weights", "heads", "heads", "norms"]
    schedule = Schedule(epochs=1, batch_size=1, learning_rate=1.0, norm_learning_rate=2.0)
    with pytest.raises(ValueError, match="norm_learning_rate is set, but no layer"):
        schedule.check_suits({"bn1": {"scale": 1.0}})


def test_a_short_task_gets_a_multiple_of_its_epochs_and_milestones_and_no_patience():
    schedule = Schedule(
        epochs=2, batch_size=TASK.size, learning_rate=0.1, milestones=(1,), patience=1, min_steps=5
    )
    events, tasks = [], [lambda: TaskData(TASK, TASK, TASK)]
    learn_tasks(
        KEY, methods.finetune(), init_params(), tasks, schedule=schedule, on_progress=events.append
    )
    found = [(event.learning_rate, event.validation_loss) for event in events[:-1]]
    assert found == [(0.1, None)] * 3 + [(0.05, None)] * 3
