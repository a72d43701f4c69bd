"""Every patch of PyTorch or another library, and every private name that we use."""
