"""The families of kernels, each with all that PyTorch and the commands need to know of it."""
