"""Networks from the modules of PyTorch, Flax and Equinox."""
