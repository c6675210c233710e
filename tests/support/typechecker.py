"""The run-time checker of annotations. It takes an int for a float, as mypy does, and numpy's ints for ints."""

import numpy as np
from beartype import BeartypeConf, FrozenDict, beartype

check = beartype(conf=BeartypeConf(is_pep484_tower=True, hint_overrides=FrozenDict({int: int | np.integer})))
