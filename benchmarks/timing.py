"""Timing both sides of a comparison, as a row of a Markdown table."""

import time

import interp

HEADER = """| Work | Against | Theirs (s) | Ours (s) | Ratio | Without oneDNN | Target | Largest difference |
|---|---|--:|--:|--:|--:|--:|--:|"""


def timed(work, repeats=1):
    """The result and the shortest time. Every piece of work ends on the CPU, so a GPU is waited for."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
    return result, min(seconds)


def row(work, peer, target, ours, theirs, difference, repeats=1):
    expected, their_seconds = theirs
    found, seconds = timed(ours, repeats)
    with interp.configure(onednn=False):
        _, stock_seconds = timed(ours, repeats)
    ratios = (
        f"{their_seconds / seconds:.1f}x | {their_seconds / stock_seconds:.1f}x | {f'{target}x' if target else 'None'}"
    )
    print(
        f"| {work} | {peer} | {their_seconds:.2f} | {seconds:.2f} | {ratios} | {difference(found, expected):.0e} |",
        flush=True,
    )
    return found, seconds
