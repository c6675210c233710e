"""Where the digits of the operands and of the sum can be read, and where the model uses them.

    python experiments/causal_digits.py --layers 16-32

It takes every flag of `interp run`; see --help.
"""

import sys

from interp.cli import main

STUDIES = ["digits", "digit-swap", "ablation"]

if __name__ == "__main__":
    main(["run", *STUDIES, *sys.argv[1:]])
