"""Interchange interventions: swap one feature between two prompts, and see whose answer comes out."""
