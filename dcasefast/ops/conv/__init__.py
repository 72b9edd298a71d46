"""The convolutions, and the choice of a kernel for each."""
