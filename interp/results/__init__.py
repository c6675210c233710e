"""What a measurement returns: tables, provenance, and charts described as data."""

from interp.results import intervals
from interp.results.figures import charts

__all__ = ["charts", "intervals"]
