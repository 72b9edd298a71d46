"""What every layer shares: files, stored formats, output folders and worker processes. No torch."""
