"""GDDR6-AiM: the device, its controller and its analytical model. They see instructions and memory only."""
