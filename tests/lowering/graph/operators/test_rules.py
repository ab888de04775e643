"""What ONNX's own cases leave out: older opsets, sizes beyond one tile, and rarer attributes."""

import numpy as np
import pytest

from tests.lowering.graph.graphs import normal
from tests.lowering.graph.operators.nodes import Const, agrees, node_model, run, whole


def case(op, opset, *operands, **attributes):
    return pytest.param(op, opset, operands, attributes, id=f"{op}-{opset}")


def floats(*values):
    return Const(values, np.float32)


def layer(gates, sides=1, size=20, features=12):
    shapes = [(sides, gates * size, features), (sides, gates * size, size), (sides, 2 * gates * size)]
    return [normal(5, 3, features), *(Const(normal(*shape) / 4) for shape in shapes)]


def bytes_of(*shape, dtype=np.uint8):
    return whole(np.iinfo(dtype).min, np.iinfo(dtype).max, *shape, dtype=dtype)


IMAGE, BLOCK, LENGTHS = normal(2, 6, 11, 14), normal(3, 140, 35), np.array([5, 0, 2], np.int32)
CHANNELS = [normal(6, seed=1), normal(6, seed=2), normal(6, seed=3), np.abs(normal(6, seed=4))]
HEADS = [normal(2, 4, 5, 8), normal(2, 2, 140, 8), normal(2, 2, 140, 6)]

OLDER = [
    case("Softmax", 9, BLOCK),
    case("LogSoftmax", 11, BLOCK, axis=-2),
    case("Hardmax", 11, IMAGE, axis=2),
    case("Clip", 9, BLOCK, min=-0.5),
    case("Slice", 9, BLOCK, starts=[1, -30], ends=[1000, -1], axes=[1, 2]),
    case("Pad", 9, IMAGE, pads=[0, 0, 1, -2, 0, 1, 3, 0], value=1.5),
    case("Squeeze", 11, normal(1, 5, 1), axes=[-1]),
    case("Unsqueeze", 11, BLOCK, axes=[4, 0]),
    case("Split", 11, BLOCK, outputs=2, axis=1, split=[131, 9]),
    case("TopK", 9, BLOCK, outputs=2, k=11, axis=1),
    case("ReduceSum", 11, BLOCK, axes=[0, -1], keepdims=0),
    case("ReduceL2", 13, BLOCK, axes=[1]),
    case("ReduceLogSumExp", 13, 100 * BLOCK, axes=[1]),
    case("ArgMin", 11, BLOCK, axis=1),
    case("Dropout", 10, BLOCK, ratio=0.3),
    case("Gemm", 9, normal(140, 33), normal(150, 140), normal(150), alpha=0.5, beta=2.0, transA=1, transB=1),
    case("BatchNormalization", 9, IMAGE, *map(Const, CHANNELS)),
    case("MeanVarianceNormalization", 9, IMAGE),
    case("Upsample", 9, IMAGE, floats(1, 1, 2, 1.5)),
    case("Upsample", 9, IMAGE, floats(1, 1, 2, 3), mode="linear"),
    case("Resize", 10, IMAGE, floats(1, 1, 0.6, 0.4)),
    case("Resize", 11, IMAGE, floats(), floats(1, 1, 3, 0.5), coordinate_transformation_mode="tf_half_pixel_for_nn"),
    case("Scatter", 9, normal(4, 3), np.array([[3, 0, 1]]), normal(1, 3)),
    case("GridSample", 16, IMAGE, normal(2, 9, 20, 2), mode="bicubic", padding_mode="reflection"),
    case("RoiAlign", 10, IMAGE, np.abs(normal(7, 4)) * 9, whole(0, 1, 7), output_height=3, sampling_ratio=2),
    case("DepthToSpace", 9, normal(2, 8, 3, 5), blocksize=2),
    case("DFT", 17, normal(2, 256, 1), onesided=1),
]
LARGER = [
    case("MatMul", 13, normal(2, 1, 130, 140), normal(3, 140, 5)),
    case("MatMul", 13, normal(140), normal(3, 140, 150)),
    case("MatMul", 13, whole(-9000, 9000, 130, 20), whole(-9000, 9000, 20, 7)),
    case("MatMulInteger", 10, bytes_of(9, 1300) | 192, bytes_of(1300, 140) | 192, np.uint8(3), bytes_of(140) % 9),
    case(
        "ConvInteger", 10, bytes_of(1, 140, 6, 6) | 192, bytes_of(4, 70, 3, 3) | 192, np.uint8(3), pads=[1] * 4, group=2
    ),
    case("Einsum", 12, normal(3, 140, 5), normal(5, 3, 7), normal(7, 7), equation="bij,jbk,kk->ib"),
    case("Einsum", 12, normal(2, 1, 4, 5), normal(3, 5, 6)[None], equation="...ij, ...jk"),
    case("Det", 11, normal(3, 7, 7)),
    case("Conv", 11, IMAGE, normal(140, 3, 3, 2), normal(140), group=2, auto_pad="SAME_LOWER", strides=[2, 3]),
    case("ConvTranspose", 11, IMAGE, normal(6, 2, 3, 2), normal(4), group=2, strides=[2, 3], output_padding=[1, 2]),
    case("ConvTranspose", 11, IMAGE, normal(6, 2, 3, 4), strides=[2, 2], auto_pad="SAME_LOWER"),
    case(
        "MaxPool", 12, np.round(IMAGE), outputs=2, kernel_shape=[3, 2], strides=[2, 3], pads=[1, 0, 1, 1], ceil_mode=1
    ),
    case("MaxPool", 12, IMAGE, outputs=2, kernel_shape=[2, 2], dilations=[2, 1], storage_order=1),
    case("AveragePool", 19, IMAGE, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1, count_include_pad=1),
    case("GlobalAveragePool", 22, normal(1, 3, 300, 290) + 1),
    case("ReduceMean", 18, normal(2, 140, 7, 7), [-1, -2], keepdims=0),
    case("LpPool", 18, IMAGE, kernel_shape=[3, 3], pads=[1] * 4, p=3),
    case("Col2Im", 18, normal(2, 12, 156), [12, 13], [3, 2], pads=[1, 1, 1, 0]),
    case("LRN", 13, normal(1, 140, 3, 3), size=5, alpha=0.1),
    case("InstanceNormalization", 22, IMAGE, *CHANNELS[:2]),
    case("GroupNormalization", 21, IMAGE, *CHANNELS[:2], num_groups=3),
    case("LayerNormalization", 17, BLOCK, normal(140, 35), normal(140, 35, seed=1), outputs=3, axis=1),
    case("LogSoftmax", 13, normal(2, 5000)),
    case("Gather", 13, BLOCK, whole(-140, 139, 2, 150), axis=1),
    case("Gather", 13, BLOCK, [[9, 7, 5], [10, 8, 6]], axis=-1),
    case("GatherElements", 13, BLOCK, whole(-140, 139, 2, 9, 30), axis=1),
    case("GatherND", 13, BLOCK, whole(-35, 34, 3, 200, 2), batch_dims=1),
    case("ScatterElements", 18, BLOCK, whole(-140, 139, 2, 9, 30), normal(2, 9, 30), axis=1, reduction="add"),
    case("ScatterND", 18, BLOCK, whole(-3, 2, 200, 2), normal(200, 35), reduction="max"),
    case("TensorScatter", 24, BLOCK, normal(3, 4, 35), np.array([138, 0, 7]), mode="circular"),
    case("TensorScatter", 24, BLOCK[:1], normal(1, 4, 35), np.array([131])),
    case("ReverseSequence", 10, BLOCK, np.array([140, 1, 77]), batch_axis=0, time_axis=1),
    case("OneHot", 11, whole(-200, 200, 3, 50), [150], np.float32([-1, 2]), axis=1),
    case("Trilu", 14, normal(600, 600), np.int64(-3), upper=0),
    case("Tile", 13, BLOCK, [2, 1, 3]),
    case("Slice", 13, BLOCK, [-1, -99], [-(2**63), -(2**63)], [1, 2], [-3, -1]),
    case("Pad", 19, BLOCK, [0, 2, -1, 1, -3, 4], np.float32(7)),
    case("Pad", 19, BLOCK, [5, 3], None, [-2], mode="reflect"),
    case("CumSum", 14, whole(-(2**20), 2**22, 3, 300), np.int32(1), exclusive=1, reverse=1),
    case("TopK", 11, whole(-(2**31), 2**31 - 1, 3, 300), [20], outputs=2, largest=0),
    case("TopK", 11, np.float32([3, np.nan, 1, np.inf, -np.inf, np.nan, np.inf]), [6], outputs=2, largest=0),
    case("ArgMax", 13, whole(0, 9, 3, 300, dtype=np.int32) + 2**30, axis=1, select_last_index=1),
    case("ReduceMean", 18, whole(-99, 99, 3, 300, dtype=np.int32), [1]),
    case("ReduceSum", 13, whole(0, 2**22, 3, 300), [1]),
    case("ReduceMax", 18, whole(2**30, 2**30 + 50, 3, 30), [1]),
    case("Clip", 13, whole(-9, 9, 50), Const(0), Const(2**63 - 1)),
    case("Resize", 19, IMAGE, None, None, [2, 6, 150, 9], mode="cubic", exclude_outside=1),
    case("Resize", 19, IMAGE, None, None, [2, 6, 4, 5], mode="linear", antialias=1),
    case("Resize", 19, IMAGE, None, floats(1, 1, 2, 2)),
    case("Resize", 19, IMAGE, None, floats(1, 1 / 3, 0.7, 1.3)),
    case("GridSample", 20, IMAGE, normal(2, 9, 20, 2), mode="cubic", padding_mode="border", align_corners=1),
    case("QuantizeLinear", 21, BLOCK, np.abs(normal(3, 140, 5)) / 50, bytes_of(3, 140, 5), axis=2, block_size=8),
    case("DequantizeLinear", 21, bytes_of(3, 140), normal(140), bytes_of(140)),
    case("DynamicQuantizeLinear", 11, BLOCK, outputs=3),
    case("Attention", 23, *HEADS, normal(5, 140) > 0),
    case("Attention", 23, *HEADS, is_causal=1),
    case("Attention", 23, *HEADS, softcap=2.0),
    case("Attention", 24, *(each[:1] for each in HEADS), None, None, None, np.array([131]), is_causal=1),
    case("Attention", 24, *(each[:1] for each in HEADS), None, None, None, np.array([3]), is_causal=1),
    case("LSTM", 14, *layer(4, 2, 140), outputs=3, hidden_size=140, direction="bidirectional"),
    case("LSTM", 14, *layer(4), None, normal(1, 3, 20), None, normal(1, 60), outputs=3, hidden_size=20, clip=0.8),
    case("LSTM", 14, *layer(4), LENGTHS, outputs=3, hidden_size=20, input_forget=1, direction="reverse"),
    case("GRU", 14, *layer(3), None, normal(1, 3, 20), outputs=2, hidden_size=20, linear_before_reset=1),
    case("GRU", 14, *layer(3, 2), LENGTHS, outputs=2, hidden_size=20, direction="bidirectional"),
    case("RNN", 14, *layer(1), outputs=2, hidden_size=20, activations=["LeakyRelu"], activation_alpha=[0.2]),
]


@pytest.mark.parametrize(("op", "opset", "operands", "attributes"), OLDER + LARGER)
def test_a_node_agrees_with_onnx_runtime(op, opset, operands, attributes):
    agrees(*node_model(op, opset, *operands, **attributes))


@pytest.mark.parametrize(("op", "opset", "operands", "attributes"), OLDER + LARGER)
def test_a_node_of_constants_folds_to_the_same(op, opset, operands, attributes):
    constants = [Const(each) if isinstance(each, np.ndarray | np.generic) else each for each in operands]
    agrees(*node_model(op, opset, *constants, **attributes))


@pytest.mark.parametrize(("parts", "length"), [(2, None), (1, None), (2, 9), (2, 150)])
def test_the_inverse_fourier_transform_agrees_with_numpy(parts, length):
    x = normal(3, 140, 2, parts)
    wanted = np.fft.ifft(x @ np.array([1, 1j])[:parts], length, axis=1)
    got = run("DFT", 20, x, length and Const(length), Const(1), inverse=1)
    np.testing.assert_allclose(got @ [1, 1j], wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())
