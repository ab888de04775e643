"""The trn targets. A program becomes a list of NumPy calls (`plan`), and tasks on the engines (`timeline`)."""
