import numpy as np
import pytest

import kernellang as kl
import kernellang.language as nl
import stdlib_kernels as sk
from stdlib_kernels import reference

X, N = np.ones((4, 6), np.float32), np.zeros(4, np.int32)

MISTAKES = {
    "must be a tensor, not float": lambda: sk.elementwise(nl.add, X, 1.0),
    "there are no inputs": lambda: sk.elementwise(nl.exp),
    "is not a function of tiles": lambda: sk.elementwise(X, X),
    "returned None": lambda: sk.elementwise(lambda x: None, X),
    r"return a tile of shape \(4, 6\)": lambda: sk.elementwise(lambda x: nl.sum(x, axis=1), X),
    "do not broadcast": lambda: sk.elementwise(nl.add, X, X.T),
    "does not broadcast to": lambda: sk.copy(X, out=X[0].copy()),
    "is empty": lambda: sk.copy(X[:0]),
    "over the limit of 4096": lambda: sk.rowwise(nl.exp, np.ones(5000, np.float32)),
    "axis 2 does not exist": lambda: sk.cumsum(X, 2),
    "needs a shape or out": lambda: sk.fill(1.0),
    "does not fit in int8": lambda: sk.fill(200, 4, nl.int8),
    "not an order of the axes": lambda: sk.transpose(X, (0, 0)),
    "cannot join shapes": lambda: sk.concatenate([X, X.T]),
    "are float32, int32": lambda: sk.concatenate([X[:, 0], N]),
    "takes nothing from axis 1": lambda: sk.slice(X, (0, 3), (4, 3)),
    "cannot pad 2 axes": lambda: sk.pad(X, ((1, -1), (0, 0))),
    "not a mode of padding": lambda: sk.pad(X, 1, mode="mirror"),
    "'median' is not a reduction": lambda: sk.reduce(X, "median"),
    "repeat an axis": lambda: sk.reduce(X, "sum", (1, -1)),
    "cannot take 7 of the 6": lambda: sk.top_k(X, 7),
    "out must be a tuple of 2": lambda: sk.top_k(X, 2, out=X),
    "one contracts 6 and one 4": lambda: sk.matmul(X, X),
    "a is int32": lambda: sk.matmul(N, X),
    "'swish' is not an activation": lambda: sk.matmul(X, X.T, activation="swish"),
    r"bias has shape \(6,\)": lambda: sk.matmul(X, X.T, X[0]),
    r"out has shape \(4, 6\)": lambda: sk.matmul(X, X.T, out=X.copy()),
    "extras is a tuple": lambda: sk.matmul(X, X.T, extras=(X,)),
    "a block size is 0": lambda: sk.matmul(X, X.T, block_k=0),
    r"w is \[outputs, inputs\]": lambda: sk.gemv(X, X[:, 0]),
    r"bias has shape \(4, 6\)": lambda: sk.gemv(X, X[0], X),
    "operand_dtype is int8": lambda: sk.attention(X, X, X, operand_dtype="int8"),
    "causal is a tensor": lambda: sk.attention(X, X, X, X[:, :4] > 0),
    "must be a number, not str": lambda: sk.pad(X, 1, "edge"),
    "1 is not an order": lambda: sk.transpose(X, 1),
    "indices must be a tensor": lambda: sk.scatter_add(X.copy(), 0, X),
    "indices is float32": lambda: sk.gather(X, X),
    r"updates has shape \(6, 4\)": lambda: sk.scatter(X.copy(), N, X.T),
    "'sum' is not a reduction": lambda: sk.scatter(X.copy(), N, X, "sum"),
    r"start has shape \(4,\)": lambda: sk.dynamic_slice(X, N, 1),
    "5 positions do not fit": lambda: sk.dynamic_slice(X, N[:1], 5),
    "differ only on axis 0": lambda: sk.dynamic_update(X.copy(), X.T, N[:1]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_bad_argument_is_named_at_the_callers_line(message):
    with pytest.raises(kl.KernelError, match=message) as caught:
        MISTAKES[message]()
    error = caught.value
    assert (error.code, error.file, error.line) == ("bad-argument", __file__, MISTAKES[message].__code__.co_firstlineno)


def test_every_kernel_has_a_reference():
    assert set(sk.__all__) - set(reference.__all__) == {"ROW_LIMIT"}
