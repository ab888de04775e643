"""The tensor object that kernels handle, with its views and the rules for allocating one."""
