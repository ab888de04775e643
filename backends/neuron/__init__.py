"""The NeuronCore: its descriptions and its arithmetic."""
