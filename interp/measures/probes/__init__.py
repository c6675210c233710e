"""Linear classifiers on activations, scored on held-out prompts beside their controls."""
