"""Every figure of Liu et al., "Do Large Language Models Perceive Orderly Number Concepts as Humans?"

    python experiments/number_line.py --model openai-community/gpt2 --model HuggingFaceTB/SmolLM2-360M-Instruct

It takes every flag of `interp run`; see --help.
"""

import sys

from interp.cli import main

STUDIES = ["orderliness", "number-line", "context", "next-token"]

if __name__ == "__main__":
    main(["run", *STUDIES, *sys.argv[1:]])
