"""`evaluate`: reads both sides (inputs.py), aligns them (alignment.py), and scores them (scorers.py)."""
