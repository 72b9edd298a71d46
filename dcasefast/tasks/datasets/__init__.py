"""The DCASE tasks' readers, scorers and submission writers."""
