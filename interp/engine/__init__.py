"""Loading, tokenising and running models. It knows TransformerLens's internals, and no arithmetic."""
