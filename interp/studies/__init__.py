"""The built-in studies, a folder for each subject. `catalogue.py` lists them.

A study's file starts with `run(model, settings)`, which is its method, written with public names only. Its findings,
charts and claims follow, as functions of its tables.
"""

from interp.studies import claims

__all__ = ["claims"]
