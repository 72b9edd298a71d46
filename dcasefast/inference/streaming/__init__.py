"""From recordings of any length to scores, in memory that does not grow with them."""
