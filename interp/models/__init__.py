"""What interp knows of a loaded model: its sites, its hooks, its precision and its fingerprint."""
