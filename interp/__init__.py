"""Find where a language model keeps numbers and carries, and test whether it uses them.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that `interp --help` does not
wait for torch.
"""

from importlib.metadata import version

import lazy_loader

from interp.core import code_hash  # noqa: F401 (it must hash the source files before any of them runs)

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = version("interp")
