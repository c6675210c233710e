"""Sizes past which a request is taken for a slip and refused at once."""

PROMPTS = 1_000_000
"""Prompts, problems or pairs in one call. The papers use at most 20,000."""

ITEMS = 50_000
"""Items in one orderliness score, whose cost is quadratic. The paper uses 201."""

ERASURE_WIDTH = 8192
"""Features in an erasure, whose time is cubic in them. It is the width of a 70B model's residual stream."""

PROBE_SEEDS = 100
SEED = 2**32 - 1
FILE_BYTES = 200_000_000
