"""What PyTorch needs beside the operators' C++ kernels: fakes, derivatives, autocast and vmap."""
