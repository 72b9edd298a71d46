"""Recipes, batches, the training loop, losses and checkpoints. `dcasefast.train` is in `api`."""
