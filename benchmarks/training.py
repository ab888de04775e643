"""Training on scikit-learn's digits, on an emulated chip and in JAX, from the same weights and batches.

    python -m benchmarks.training [NETWORK ...] [--target spatial] [--cores 1] [--plot docs/images/training.png]

Times are CPU seconds on one thread.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from threadpoolctl import threadpool_limits

import kernellang as kl
from benchmarks.cpu_time import timed

HELD_OUT = 384
SHADES, PIXELS, WIDTH, HEADS = 17, 64, 32, 2


def digits():
    """Training and held-out data, each as rows of 64 shades from 0 to 16 and their labels."""
    shades, labels = (each.astype(np.int32) for each in load_digits(return_X_y=True))
    order = np.random.default_rng(0).permutation(len(labels))
    return [(shades[part], labels[part]) for part in (order[HELD_OUT:], order[:HELD_OUT])]


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


def mlp(p, shades):
    return jax.nn.relu(shades / 16 @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"]


def cnn(p, shades):
    x = ((shades - 5) / 6).reshape(-1, 8, 8, 1)
    for layer in "12":
        x = jax.lax.conv_general_dilated(x, p[f"w{layer}"], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        x = jnp.tanh(x + p[f"b{layer}"])
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return x.reshape(len(x), -1) @ p["w3"] + p["b3"]


def transformer(p, shades):
    """Predicts each pixel from those before it."""
    x = p["embedding"][shades] + p["positions"]
    q, k, v = jnp.split((jax.nn.standardize(x) @ p["qkv"]).reshape(len(x), PIXELS, 3 * HEADS, -1), 3, axis=2)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(WIDTH // HEADS)
    weights = jax.nn.softmax(jnp.where(np.tri(PIXELS, dtype=bool), scores, -1e9))
    x = x + jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape) @ p["out"]
    x = x + jax.nn.gelu(jax.nn.standardize(x) @ p["up"] + p["bias"]) @ p["down"]
    return (jax.nn.standardize(x) @ p["head"])[:, :-1]


def sgd(rate, momentum=0.9):
    def update(params, velocity, gradients):
        velocity = jax.tree.map(lambda v, g: momentum * v + g, velocity, gradients)
        return jax.tree.map(lambda p, v: p - rate * v, params, velocity), velocity

    return lambda params: jax.tree.map(np.zeros_like, params), update


class AdamState(NamedTuple):
    count: np.ndarray
    mu: dict
    nu: dict


def adam(rate, steps=None, b1=0.9, b2=0.999):
    """With `steps`, the rate falls in a line to zero after that many."""

    def start(params):
        return AdamState(np.zeros((), np.int32), *(jax.tree.map(np.zeros_like, params) for _ in range(2)))

    def update(params, state, gradients):
        count, now = state.count + 1, rate * (1 - state.count / steps) if steps else rate
        mu = jax.tree.map(lambda m, g: b1 * m + (1 - b1) * g, state.mu, gradients)
        nu = jax.tree.map(lambda n, g: b2 * n + (1 - b2) * g * g, state.nu, gradients)

        def moved(p, m, n):
            return p - now * (m / (1 - b1**count)) / (jnp.sqrt(n / (1 - b2**count)) + 1e-8)

        return jax.tree.map(moved, params, mu, nu), AdamState(count, mu, nu)

    return start, update


class Recipe(NamedTuple):
    forward: Callable
    shapes: dict
    optimizer: tuple
    batch: int
    steps: int
    wanted: Callable = lambda shades, labels: labels

    def start(self):
        rng = np.random.default_rng(0)
        params = {
            name: (rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape) * (len(shape) > 1)).astype(np.float32)
            for name, shape in self.shapes.items()
        }
        return params, self.optimizer[0](params)

    def step(self, params, state, shades, wanted):
        loss, gradients = jax.value_and_grad(lambda p: cross_entropy(self.forward(p, shades), wanted))(params)
        return loss, *self.optimizer[1](params, state, gradients)

    def batches(self, steps):
        (shades, labels), _ = digits()
        rng = np.random.default_rng(1)
        picks = [rng.choice(len(labels), self.batch, replace=False) for _ in range(steps)]
        return [(shades[each], self.wanted(shades[each], labels[each])) for each in picks]


RECIPES = {
    "MLP": Recipe(mlp, {"w1": (64, 64), "b1": (64,), "w2": (64, 10), "b2": (10,)}, sgd(0.2), batch=128, steps=40),
    "CNN": Recipe(
        cnn,
        {"w1": (3, 3, 1, 8), "b1": (8,), "w2": (3, 3, 8, 16), "b2": (16,), "w3": (64, 10), "b3": (10,)},
        adam(0.03, steps=55),
        batch=48,
        steps=45,
    ),
    "transformer": Recipe(
        transformer,
        {
            "embedding": (SHADES, WIDTH),
            "positions": (PIXELS, WIDTH),
            "qkv": (WIDTH, 3 * WIDTH),
            "out": (WIDTH, WIDTH),
            "up": (WIDTH, 4 * WIDTH),
            "bias": (4 * WIDTH,),
            "down": (4 * WIDTH, WIDTH),
            "head": (WIDTH, SHADES),
        },
        adam(0.01),
        batch=2,
        steps=30,
        wanted=lambda shades, labels: shades[:, 1:],
    ),
}


def train(step, params, state, batches):
    losses = []
    for batch in batches:
        loss, params, state = step(params, state, *batch)
        losses.append(float(loss))
    return np.array(losses), params


def measure(name, target, cores):
    """Prints a row of the table, and gives the two curves."""
    recipe, (shades, labels) = RECIPES[name], digits()[1]
    batches, wanted = recipe.batches(recipe.steps), recipe.wanted(shades, labels)
    expected, jax_params = train(jax.jit(recipe.step), *recipe.start(), batches)
    with kl.target(target):
        sample = (*recipe.start(), *batches[0])
        step, compiling = timed(kl.compile, recipe.step, *sample, donate=("params", "state"), cores=cores)
        (losses, params), training = timed(train, step, *kl.device_put(recipe.start()), batches)
    right = [
        np.mean(recipe.forward(jax.tree.map(np.asarray, each), shades).argmax(-1) == wanted)
        for each in (params, jax_params)
    ]
    print(
        f"| {name} | {recipe.steps} x {recipe.batch} | {right[0]:.1%} / {right[1]:.1%} "
        f"| {np.abs(losses / expected - 1).max():.3%} | {(kl.profile(step).seconds or 0) * 1e6:,.0f} "
        f"| {compiling:.0f} | {training:.0f} |",
        flush=True,
    )
    return losses, expected


def plot(curves, target, path):
    figure = Figure(figsize=(3.4 * len(curves), 2.8), layout="constrained")
    for axes, (name, (losses, expected)) in zip(
        figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True
    ):
        axes.plot(expected, color="0.75", linewidth=4, label="JAX")
        axes.plot(losses, color="C0", linewidth=1.2, label=target)
        axes.set(title=name, xlabel="step", ylabel="training loss", ylim=(0, None))
        axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(RECIPES))
    parser.add_argument("--target", default="spatial")
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--plot")
    arguments = parser.parse_args()
    print("| Network | Steps x batch | Held out, ours / JAX | Largest gap in loss | Modelled us | Compile | Train |")
    with threadpool_limits(1):
        curves = {name: measure(name, arguments.target, arguments.cores) for name in arguments.networks}
    if arguments.plot:
        plot(curves, arguments.target, arguments.plot)


if __name__ == "__main__":
    main()
