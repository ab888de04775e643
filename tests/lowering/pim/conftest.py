import pytest

import kernellang as kl


@pytest.fixture(autouse=True)
def _in_memory():
    with kl.target("pim"):
        yield
