"""Time the file readers on files past their limits, and on lines that could make a regular expression backtrack.

python benchmarks/readers.py
"""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

from timing import timed

import interp

TOO_LARGE = {
    "1,000,001 lines": "123 + 456\n" * 1_000_001,
    "1,000,001 JSON records": '{"a": 1, "b": 2}\n' * 1_000_001,
    "1,000,001 rows of JSON columns": json.dumps({name: dict.fromkeys(range(1_000_001), 1) for name in "ab"}),
    "A line of 100,000 digits": "1" * 100_000 + " + 2\n",
}
PIECES = [" ", "1", "1 ", "1,", "-", "|-", '"', "[", "# ", "a "]


def seconds_to_read(text, reader=interp.read_problems):
    def read_or_refuse():
        with suppress(interp.InputError):
            reader(path)

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "file.txt").write_text(text)
        return timed(read_or_refuse, repeats=3)[1]


def main():
    unit = seconds_to_read("123 + 456\n" * 100_000)
    print(f"Reading 100,000 problems takes {unit:.2f} s. As a share of that, a refusal takes:")
    for name, text in TOO_LARGE.items():
        print(f"  {name}: {seconds_to_read(text) / unit:.2f}")
    ratios = []
    for reader in (interp.read_problems, interp.read_items, interp.read_contexts):
        for piece in PIECES:
            short, long = (seconds_to_read((piece * (n // len(piece)) + "x\n") * 2, reader) for n in (1_900, 19_000))
            ratios.append(long / short)
    print(f"A line 10 times as long takes at most {max(ratios):.1f} times as long (target: about 10, and not 100).")


if __name__ == "__main__":
    main()
