import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernellang as kl
from tests.tiles import normal, refused

pytestmark = pytest.mark.torch
X = normal(4, 6)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


def test_a_module_keeps_its_call_and_its_weights_are_a_copy(torch, capfd):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.GELU(), torch.nn.LayerNorm(8))

        def forward(self, batch, linear=None, scale=1.0):
            hidden = self.body(batch["x"]) * scale + linear
            return {"hidden": hidden, "rest": [hidden.argmax(1), None, batch["x"]]}

    net, x = Net(), torch.tensor(X)
    compiled = kl.compile(net, {"x": x}, kwargs={"linear": x[:, :1], "scale": 2.0})
    expected = net({"x": x}, x[:, :1], 2.0)
    assert kl.compare(compiled, {"x": X}, X[:, :1], 2.0) and capfd.readouterr() == ("", "")
    net.body[0].weight.data.zero_()
    result = compiled({"x": x}, X[:, :1])
    assert_allclose(result["hidden"], expected["hidden"].detach(), atol=1e-5)
    assert torch.equal(torch.from_dlpack(result["rest"][0]), expected["rest"][0]) and result["rest"][1] is None
    assert_allclose(result["rest"][2], X)
    assert any(record.node.startswith("body.2/LayerNormalization") for record in compiled.placement)


def test_recurrent_and_convolutional_modules_agree_with_torch(torch):
    nn = torch.nn
    assert kl.compare(nn.LSTM(6, 5, 2), torch.tensor(X)[:, None])
    assert kl.compare(nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(True)).eval(), X[None, None])


def test_a_function_is_traced_by_the_framework_that_it_is_written_for(torch):
    x = torch.tensor(X)
    assert_allclose(kl.compile(lambda d: {"out": d["x"].transpose(0, 1) * 2}, {"x": x})({"x": x})["out"], 2 * X.T)
    for function, sample in ((jnp.tanh, x), (lambda x: np.tanh(x), x), (lambda x: torch.tanh(x), X)):
        assert_allclose(kl.compile(function, sample)(sample), np.tanh(X), rtol=1e-5)


def test_training_mode_is_refused_where_it_matters(torch):
    for layer, words in ((torch.nn.Dropout(), "dropout"), (torch.nn.BatchNorm1d(6), "batch_norm")):
        with refused("unsupported", "training mode", words, ".eval()"):
            kl.compile(torch.nn.Sequential(layer), X)
    assert kl.compare(torch.nn.Dropout(0.0), X)


def test_what_torch_cannot_trace_or_export_is_named(torch):
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            return x + self.calls.add_(1)

    for source, words in [
        (Counter(), "changes its own calls"),
        (torch.nn.Linear(5, 2), "torch cannot trace it"),
        (lambda x: x if torch.sum(x) > 0 else -x, "data-dependent"),
        (lambda x: torch.special.zeta(x, x), "zeta"),
    ]:
        with refused("unsupported", words):
            kl.compile(source, torch.tensor(X))


def test_all_that_the_exporter_lacks_is_listed_with_its_lines(torch):
    class Special(torch.nn.Module):
        def forward(self, x):
            first = torch.lgamma(x)
            return first + torch.special.zeta(x, x)

    with pytest.raises(kl.KernelError, match="lgamma, zeta") as caught:
        kl.compile(torch.nn.Sequential(Special()), torch.tensor(X))
    start = Special.forward.__code__.co_firstlineno
    assert [(note.label, note.line - start) for note in caught.value.finding.notes] == [("0/lgamma", 1), ("0/zeta", 2)]


def test_float64_weights_get_a_hint(torch):
    with refused("unsupported", ".float()"):
        kl.compile(torch.nn.Linear(6, 2).double(), X)


def test_a_change_to_an_argument_that_is_not_returned_warns(torch):
    def remember(x, cache):
        cache[0] = x[0]
        return cache.sum()

    with pytest.warns(kl.KernelWarning, match="changes cache in place"):
        kl.compile(remember, torch.tensor(X), torch.tensor(X))
    with warnings.catch_warnings(action="error", category=kl.KernelWarning):
        kl.compile(torch.nn.ReLU(inplace=True), X)


def stateful(torch, step):
    class Stateful(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))
            self.scale, self.kept = torch.nn.Parameter(torch.ones(())), None

        forward = step

    return Stateful()


def accumulates(self, x):
    self.kept = x if self.kept is None else self.kept + x
    return self.kept * 2


def counts(self, x):
    self.count = self.count + 1
    return x * self.count


def shows_its_input(self, x):
    self.kept = x
    return x * 2


def caches_a_table(self, x):
    if self.kept is None:
        self.kept = self.scale.cos()
    return x * self.kept


def test_state_that_the_next_call_would_read_warns(torch):
    for step, name in ((accumulates, "kept"), (counts, "count")):
        with pytest.warns(kl.KernelWarning, match=f"keeps {name} for its next call"):
            kl.compile(stateful(torch, step), X)
    with pytest.warns(kl.KernelWarning, match="keeps scale for its next call"):
        clamped = kl.compile(stateful(torch, lambda self, x: x * self.scale.clamp_(max=0.5)), X)
    np.testing.assert_array_equal(clamped(X), X / 2)


def test_a_tensor_that_is_only_kept_or_cached_does_not_warn(torch):
    from torch.nn.utils import prune

    pruned = prune.identity(torch.nn.Linear(6, 2), "weight")
    for module in (stateful(torch, shows_its_input), stateful(torch, caches_a_table), pruned):
        with warnings.catch_warnings(action="error", category=kl.KernelWarning):
            kl.compile(module, X)
