"""NumPy's meaning for a function that JAX traces.

`hooks` takes each operator, method and NumPy call off the tracer. `stand_ins` asks NumPy itself for the result's dtype,
or for its error. `ufuncs`, `functions` and `indexing` then compute that result with `jax.numpy`, on operands that
`casts` has converted as NumPy would.
"""
