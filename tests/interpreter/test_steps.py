import ml_dtypes
import numpy as np
import pytest

from stdlib_kernels import transpose
from tests.tiles import normal


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int8])
@pytest.mark.parametrize(("shape", "axes"), [((130, 1024), (1, 0)), ((3, 70, 1024), (2, 0, 1))])
def test_a_transpose_of_rows_that_crowd_the_cache_keeps_every_element(dtype, shape, axes):
    x = (normal(*shape) * 20).astype(dtype)
    np.testing.assert_array_equal(transpose(x, axes), x.transpose(axes), strict=True)
