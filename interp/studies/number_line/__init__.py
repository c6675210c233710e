"""Are numbers held in order? The studies of Liu et al."""
