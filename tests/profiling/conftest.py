import pytest

import kernellang as kl
from tests.profiling.subjects import MACHINES, SMALL, product


@pytest.fixture(scope="session")
def profiles():
    return kl.profile(product, *SMALL, targets=MACHINES)


@pytest.fixture(params=MACHINES)
def profile(request, profiles):
    return profiles[request.param]
