"""Regression on activations: lines, circles, helices and spectra."""
