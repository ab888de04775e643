"""The trn targets: a program becomes a list of NumPy calls."""
