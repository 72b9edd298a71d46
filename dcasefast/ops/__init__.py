"""torch operators: allocation, autograd, and the plain PyTorch twin beside each."""
