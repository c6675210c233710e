"""Loading, tokenising and running models. Only this package knows TransformerLens's internals."""
