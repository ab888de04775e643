"""The rules of ONNX's operators, a file for each topic. Importing a file enters its rules in `RULES`."""

from lowering.graph.operators import (
    activations,
    arithmetic,
    attention,
    control,
    conversions,
    convolution,
    indexing,
    normalization,
    pooling,
    products,
    recurrent,
    reductions,
    shapes,
)
from lowering.graph.operators.table import RULES

TOPICS = (
    arithmetic,
    activations,
    conversions,
    shapes,
    indexing,
    reductions,
    products,
    convolution,
    pooling,
    normalization,
    attention,
    recurrent,
    control,
)

__all__ = ["RULES", "TOPICS"]
