"""Direct effects, path patching and circuit search."""
