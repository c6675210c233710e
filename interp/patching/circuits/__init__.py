"""Logit attribution, path patching and circuit search."""
