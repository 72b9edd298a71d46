"""torch operators: allocation, autograd, and the plain PyTorch reference beside each."""
