"""Running without the tests' checks of annotations, as users do."""

from contextlib import contextmanager

import jaxtyping


@contextmanager
def unchecked():
    """For calls that break an annotation on purpose, and for simulations, which the checks slow severalfold."""
    before = jaxtyping.config.jaxtyping_disable
    jaxtyping.config.update("jaxtyping_disable", True)
    try:
        yield
    finally:
        jaxtyping.config.update("jaxtyping_disable", before)
