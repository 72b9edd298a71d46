"""From scores over time to events, and the files that keep such scores."""
