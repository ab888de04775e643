import pytest

import kernellang as kl


@pytest.fixture(autouse=True)
def _on_the_chip():
    with kl.target("spatial"):
        yield


@pytest.fixture
def detector():
    """Every launch runs under the overwrite detector."""
    with kl.options(checks={"overwrite": "error"}):
        yield
