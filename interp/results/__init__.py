"""What a measurement returns: tables, provenance, and charts described as data."""
