"""Published networks, with every operator built from the library's kernels, against ONNX Runtime."""

import functools

import numpy as np
import onnxruntime
import pytest

import kernellang as kl

pytestmark = pytest.mark.torch


@pytest.fixture(scope="module")
def networks():
    from benchmarks import networks  # it imports torch

    return networks


@functools.cache
def exported(networks, name):
    module, x = (networks.resnet(name), networks.photograph()) if name in (18, 50) else networks.recurrent(name)
    return networks.exported(module, x).SerializeToString(), {"x": x.numpy()}


def both(model, compiled, sample):
    wanted = onnxruntime.InferenceSession(model).run(None, sample)
    return zip(map(np.asarray, compiled(sample).values()), wanted, strict=True)


def cosine(got, wanted):
    return ((got * wanted).sum(-1) / np.linalg.norm(got, axis=-1) / np.linalg.norm(wanted, axis=-1)).min()


@pytest.mark.parametrize(
    ("target", "precision"), [("trn3", None), ("trn3", "16"), ("jax", None), ("spatial", None), ("pim", "16")]
)
def test_minilm_gives_the_embeddings_of_real_sentences(networks, target, precision):
    path, samples = networks.minilm_path(), list(map(networks.minilm_inputs, networks.SENTENCES))
    compiled = kl.compile(path, samples[-1], target=target, precision=precision)
    for sample in samples[: 1 if target == "spatial" else None]:
        for got, wanted in both(path, compiled, sample):
            assert cosine(got, wanted) > 0.999
            assert precision or np.abs(got - wanted).max() < 1e-3


@pytest.mark.parametrize(
    ("depth", "target"), [(18, "trn3"), (18, "jax"), (18, "spatial"), (18, "pim"), (50, "trn3"), (50, "jax")]
)
def test_a_resnet_classifies_a_photograph_alike(networks, depth, target):
    model, sample = exported(networks, depth)
    for got, wanted in both(model, kl.compile(model, sample, target=target), sample):
        assert got.argmax() == wanted.argmax()
        assert cosine(got, wanted) > 0.999


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize(("target", "precision"), [("trn3", None), ("jax", None), ("spatial", None), ("pim", "16")])
def test_two_recurrent_layers_agree(networks, kind, target, precision):
    model, sample = exported(networks, kind)
    for got, wanted in both(model, kl.compile(model, sample, target=target, precision=precision), sample):
        assert np.abs(got - wanted).max() < (3e-2 if precision else 1e-4)
