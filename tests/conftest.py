import os

import pytest
from hypothesis import HealthCheck, settings

import kernellang as kl

pytest_plugins = ["pytester"]
pytest.register_assert_rewrite("tests.tiles")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _default_target(monkeypatch):
    monkeypatch.delenv("KERNELLANG_TARGET", raising=False)
    for name in [name for name in os.environ if name.startswith(("NKI_", "NEURON_"))]:
        monkeypatch.delenv(name)


@pytest.fixture(params=["trn3", "jax"])
def every_target(request):
    """Runs the test once on each of the two executors."""
    with kl.target(request.param):
        yield request.param


@pytest.fixture
def unchecked_values():
    """For tests of the arithmetic itself, whose integers may lose bits and whose arguments may leave a fit's range."""
    with kl.options(checks={"precision-loss": "off", "out-of-domain": "off"}):
        yield
