"""One self-contained HTML page that shows how a run trained and what it gets wrong."""
