"""Shapes and types at which the plain way to write a kernel would break an operand rule. A warning fails a test."""

import numpy as np
import pytest

import kernellang as kl
import stdlib_kernels as library
from tests.tiles import integers, normal


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.bool_])
@pytest.mark.parametrize(("shape", "axes"), [((200, 150), (1, 0)), ((256, 150), (1, 0)), ((3, 70, 130), (2, 0, 1))])
def test_bytes_are_transposed_although_dma_transposes_none(shape, axes, dtype):
    x = integers(-128, 128, *shape).astype(dtype)
    assert np.array_equal(library.transpose(x, axes), x.transpose(axes))


def windows(x, rank, stride=1):
    every = np.lib.stride_tricks.sliding_window_view(x, (3,) * rank, axis=tuple(range(2, x.ndim)))
    return every[:, :, *[slice(None, None, stride)] * rank]


@pytest.mark.parametrize(("side", "stride"), [(12, 1), (5, 2)])
def test_a_depthwise_convolution_of_several_images_keeps_to_two_free_dimensions(side, stride):
    x, w = normal(4, 8, side, side), normal(8, 1, 3, 3)
    expected = np.einsum("nchwij,cij->nchw", windows(x, 2, stride), w[:, 0])
    np.testing.assert_allclose(library.conv(x, w, groups=8, stride=stride), expected, atol=1e-5)


def test_a_convolution_of_several_volumes_keeps_to_three_free_dimensions():
    x, w = normal(2, 80, 4, 4, 4), normal(8, 80, 3, 3, 3)
    np.testing.assert_allclose(library.conv(x, w), np.einsum("ncdhwijk,ocijk->nodhw", windows(x, 3), w), atol=1e-3)


def test_a_padded_window_is_not_transposed_into_the_middle_of_a_tile():
    x, w = normal(1, 100, 64), normal(8, 64, 3)
    result = kl.jit(lambda x, w: library.conv(x.permute((0, 2, 1)), w, padding=1))(x, w)
    padded = np.pad(x.transpose(0, 2, 1), ((0, 0), (0, 0), (1, 1)))
    np.testing.assert_allclose(result, np.einsum("ncwi,oci->now", windows(padded, 1), w), atol=1e-4)
