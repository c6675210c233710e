"""Time `interp run carry-swap` from a cold cache under TransformerLens 3.9 and 4, and compare the two tables.

python benchmarks/lens_4.py PYTHON_WITH_LENS_4 [OPTIONS OF interp run ...]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import timed

import interp

ROOT = Path(__file__).resolve().parent.parent


def carry_swap(python, options):
    """The study's result, and the seconds that the whole command takes. Both sides run this checkout's code."""
    with tempfile.TemporaryDirectory() as folder:
        command = [python, "-m", "interp", "run", "carry-swap", "--out", f"{folder}/results", *options]
        cold = os.environ | {"INTERP_CACHE": f"{folder}/cache", "PYTHONPATH": str(ROOT)}
        seconds = timed(lambda: subprocess.run(command, env=cold, stdout=subprocess.DEVNULL, check=True))[1]
        (saved,) = Path(folder).glob("results/*/carry-swap.json")
        return interp.Result.load(saved), seconds


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    (old, old_seconds), (new, new_seconds) = (carry_swap(one, sys.argv[2:]) for one in (sys.executable, sys.argv[1]))
    for result, seconds in ((old, old_seconds), (new, new_seconds)):
        version = result.meta["versions"]["transformer-lens"]
        print(f"TransformerLens {version}, a {result.meta['class']} on the {result.meta['path']} path: {seconds:.0f} s")
    print(f"Version 4 takes {new_seconds / old_seconds:.2f} times as long (target: at most 1.3).")
    differences = (old.table.counterfactual - new.table.counterfactual).abs()
    print(f"{(differences > 0).sum()} of {len(differences)} rates differ, by at most {differences.max():.3f}.")
