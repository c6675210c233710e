"""What is asked of a model: prompts, features, pairs, splits and users' files. Nothing here imports torch."""
