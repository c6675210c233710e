"""Sparse dictionaries: attaching one, running edits and reads of its latents, and measuring its error."""
