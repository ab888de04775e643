"""The NumPy interpreter: the IR's reference semantics, as a plan of NumPy calls."""
