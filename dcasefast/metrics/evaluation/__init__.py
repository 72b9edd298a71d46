"""`evaluate`: reads both sides, aligns them, and scores them."""
