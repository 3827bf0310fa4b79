"""FlexAttention: our own function, and the route from PyTorch's."""
