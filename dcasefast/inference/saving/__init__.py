"""The folders and files that prediction writes."""
