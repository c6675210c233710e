"""Timing both sides of a comparison, as a row of a Markdown table."""

import time

import interp

HEADER = """| Work | Against | Theirs (s) | Ours (s) | Ratio | Without oneDNN | Target | Largest difference |
|---|---|--:|--:|--:|--:|--:|--:|"""


def timed(work):
    """Every piece of work ends by bringing its result to the CPU, so a GPU is waited for."""
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def row(work, peer, target, ours, theirs, difference):
    expected, their_seconds = theirs
    found, seconds = timed(ours)
    with interp.configure(onednn=False):
        _, stock_seconds = timed(ours)
    ratios = (
        f"{their_seconds / seconds:.1f}x | {their_seconds / stock_seconds:.1f}x | {f'{target}x' if target else 'None'}"
    )
    print(
        f"| {work} | {peer} | {their_seconds:.2f} | {seconds:.2f} | {ratios} | {difference(found, expected):.0e} |",
        flush=True,
    )
    return found, seconds
