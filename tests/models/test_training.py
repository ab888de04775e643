"""A few steps of each network of benchmarks/training.py, against JAX."""

import jax
import numpy as np
import pytest

import kernellang as kl
from benchmarks.training import RECIPES, adam, train
from lowering.spatial.runtime.board import SpatialBoard

pytestmark = pytest.mark.slow

DONATED = ("params", "state")


def assert_follows_jax(recipe, step, params, state, batches):
    wanted_losses, wanted = train(jax.jit(recipe.step), *recipe.start(), batches)
    losses, params = train(step, params, state, batches)
    np.testing.assert_allclose(losses, wanted_losses, rtol=1e-4)
    for name, first in recipe.start()[0].items():
        # Adam takes a full step along a gradient that is only rounding, so single elements may differ.
        assert np.linalg.norm(np.asarray(params[name]) - wanted[name]) < 0.01 * np.linalg.norm(wanted[name] - first)


@pytest.mark.parametrize(
    ("name", "target"),
    [("MLP", "spatial"), ("CNN", "trn3"), ("transformer", "trn3")],
)
def test_the_loss_and_the_parameters_follow_jax(name, target):
    recipe = RECIPES[name]._replace(batch=2)
    batches = recipe.batches(3)
    with kl.target(target):
        step = kl.compile(recipe.step, *recipe.start(), *batches[0], donate=DONATED, cores=1)
        assert_follows_jax(recipe, step, *kl.device_put(recipe.start()), batches)


def test_parameters_and_an_optimizers_state_stay_in_place_on_the_spatial_chip(monkeypatch):
    start, update = adam(0.01)

    def chained_update(params, state, gradients):
        params, inner = update(params, state[0], gradients)
        return params, (inner, (), None)

    recipe = RECIPES["MLP"]._replace(
        forward=lambda p, shades: shades / 16 @ p["w"] + p["b"],
        shapes={"w": (64, 10), "b": (10,)},
        optimizer=(lambda params: (start(params), (), None), chained_update),  # as optax.chain nests its states
        batch=16,
    )
    batches, moves = recipe.batches(3), []

    def watch(method):
        original = getattr(SpatialBoard, method)
        monkeypatch.setattr(SpatialBoard, method, lambda *args: moves.append((method, args[-1])) or original(*args))

    with kl.target("spatial"):
        compiled = kl.compile(recipe.step, *recipe.start(), *batches[0], donate=DONATED)
        params, state = kl.device_put(recipe.start())
    for method in ("upload", "relaid"):
        watch(method)

    def step(*args):
        moves.clear()
        results = compiled(*args)
        if int(state[0].count) > 1:
            assert moves == [("upload", "shades"), ("upload", "wanted")]
        return results

    assert_follows_jax(recipe, step, params, state, batches)
    assert int(state[0].count) == 3
