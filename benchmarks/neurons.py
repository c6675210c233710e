"""Time the study `neurons` and one explanation, in units of Hugging Face reading 1,000 sums.

python benchmarks/neurons.py [--model NAME] [--device DEVICE] [--dtype DTYPE] [--out FOLDER]
"""

import tempfile

import torch
from peers import hugging_face, hugging_face_states, last_states
from timing import load, options_parser, timed

import interp

if __name__ == "__main__":
    parser = options_parser(__doc__)
    parser.add_argument("--out", help="keep the results in this folder")
    options = parser.parse_args()
    model, sums = load(options), [f"Calculate: {problem} = " for problem in interp.sample_problems(1000)]
    with torch.no_grad():
        unit = last_states(model, sums, hugging_face_states(hugging_face(options.model, model)))[1]

    with tempfile.TemporaryDirectory() as folder:
        out = options.out or folder
        work = {
            "`neurons`, saved": (300, lambda: interp.run_study("neurons", model).save(out)),
            "`explain`, saved": (30, lambda: interp.explain(model, "286+151").save(out)),
        }
        print(f"One unit is {unit:.0f} s.\n\n| Work | Seconds | Units | Target (s) |\n|---|--:|--:|--:|")
        for name, (target, run) in work.items():
            _, seconds = timed(run)
            print(f"| {name} | {seconds:.0f} | {seconds / unit:.2f} | {target} |", flush=True)
