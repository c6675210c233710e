"""Trials that check a model's logits, sites and batches before the runner relies on them."""
