"""One experiment a file, written with public names only.

`run(model, settings)` is the method. Its findings, charts and claims stand below it, as functions of its tables.
"""
