"""The IR to GDDR6-AiM: matrix products go to the banks, and the rest runs on the host's NumPy plan."""
