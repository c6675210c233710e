"""The HTML page, made from saved results alone."""
