"""Single MLP neurons: finding those that matter, and knocking them out."""
