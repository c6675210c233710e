"""The fast path, which computes each distinct prefix of the prompts once."""
