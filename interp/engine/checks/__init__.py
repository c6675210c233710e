"""Trial runs that check a model's logits and sites before the runner relies on them."""
