"""Where the model uses the carry, along which direction, and through which heads.

    python experiments/causal_carry.py --preset paper

It takes every flag of `interp run`; see --help.
"""

import sys

from interp.cli import main

STUDIES = ["patching", "carry-swap", "ablation", "heads"]

if __name__ == "__main__":
    main(["run", *STUDIES, *sys.argv[1:]])
