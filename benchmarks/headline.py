"""Time `interp run` from a cold cache, in units of Hugging Face reading 1,000 sums, and then a trial of one study.

python benchmarks/headline.py [--model NAME] [--device DEVICE] [--dtype DTYPE] [--out FOLDER]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from peers import hugging_face, hugging_face_states, last_states
from timing import load, options_parser, timed

import interp

if __name__ == "__main__":
    parser = options_parser(__doc__)
    parser.add_argument("--out", help="a new folder in which to keep the results")
    options = parser.parse_args()
    model, sums = load(options), [f"Calculate: {problem} = " for problem in interp.sample_problems(1000)]
    with torch.no_grad():
        unit = last_states(model, sums, hugging_face_states(hugging_face(options.model, model)))[1]

    with tempfile.TemporaryDirectory() as folder:
        out = Path(options.out or f"{folder}/results")
        command = [sys.executable, "-m", "interp", "run", "--model", options.model, "--out", out, "--overwrite"]
        command += ["--device", str(model.cfg.device), "--dtype", options.dtype]
        cold = os.environ | {"INTERP_CACHE": f"{folder}/cache"}
        seconds = timed(lambda: subprocess.run(command, env=cold, stdout=subprocess.DEVNULL, check=True))[1]
        by_study = {path.stem: interp.Result.load(path).meta["seconds"] for path in out.glob("*/*.json")}
    print(f"`interp run` takes {seconds:.0f} s, which is {seconds / unit:.1f} units of {unit:.1f} s (target 5).")
    print(", ".join(f"{study} {own / unit:.1f}" for study, own in by_study.items()), flush=True)

    trial = interp.Settings(layers=[model.cfg.n_layers * 25 // 32], pairs=8)
    for study in ("patching", "carry-swap"):
        seconds = timed(lambda study=study: interp.run_study(study, model, trial))[1]
        print(f"`{study}` with one layer and 8 pairs takes {seconds:.1f} s, or {seconds / unit:.2f} units.")
