"""Every figure and table of Yan, "Addition in Four Movements".

    python experiments/four_movements.py --preset paper

It takes every flag of `interp run`; see --help.
"""

import sys

from interp.cli import main

STUDIES = ["accuracy", "structure", "sums", "carry", "digits", "transfer", "lens", "stages"]

if __name__ == "__main__":
    main(["run", *STUDIES, *sys.argv[1:]])
