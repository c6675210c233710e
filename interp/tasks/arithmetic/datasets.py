"""Seeded sets of distinct problems. Where fewer exist than are asked for, all of them are returned."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator

from interp import limits
from interp.errors import InputError, check_choice, check_count
from interp.tasks.arithmetic.problem import MAX_DIGITS, Problem

STRUCTURES = ("a+b", "b+a", "a+a")

# Spaces up to this size are searched to the end; larger ones are searched this far past the last find.
_PATIENCE = 1_000_000


def numbers(digits: int) -> range:
    """The numbers with exactly this many digits."""
    check_count("digits", digits, MAX_DIGITS)
    return range(0 if digits == 1 else 10 ** (digits - 1), 10**digits)


def sample_problems(
    n: int,
    *,
    digits: int = 3,
    op: str = "+",
    answer_digits: int | None = None,
    where: Callable[[Problem], object] | None = None,
    seed: int = 0,
) -> list[Problem]:
    """Draw uniformly from the problems whose operands both have `digits` digits.

    `answer_digits` keeps positive answers of that length, and `where` is any further condition.
    With the same seed, a smaller sample is the start of a larger one.
    """
    check_count("n", n, limits.PROMPTS)
    answers = numbers(answer_digits) if answer_digits else None
    return _take(
        n,
        _shuffled(numbers(digits), op, seed),
        lambda p: (answers is None or p.answer in answers) and (where is None or where(p)),
    )


def carry_problems(n: int, *, digits: int = 3, seed: int = 0) -> list[Problem]:
    """Sums in which every pattern of carries is equally common.

    So each place is balanced, and no place's carry tells anything about another's.
    `n` is rounded down to a multiple of the 2**digits patterns.
    """
    check_count("digits", digits, 8)
    patterns = 2**digits
    each = check_count("n", n, limits.PROMPTS, least=patterns) // patterns
    bins: dict[tuple[int, ...], list[Problem]] = {key: [] for key in itertools.product((0, 1), repeat=digits)}
    unfilled = patterns
    for problem in _shuffled(numbers(digits), "+", seed):
        found = bins[tuple(problem.carry(place) for place in range(digits))]
        found.append(problem)
        unfilled -= len(found) == each
        if not unfilled:
            break
    return [problem for row in zip(*bins.values(), strict=False) for problem in row]


def sum_problems(totals: Iterable[int], each: int, *, seed: int = 0) -> list[Problem]:
    """`each` problems for every total, with positive addends of any length."""
    check_count("each", each, limits.PROMPTS)
    rng = random.Random(seed)
    return [
        Problem(a, total - a)
        for total in totals
        for a in rng.sample(range(1, total), min(each, check_count("a total", total, 10**MAX_DIGITS, least=2) - 1))
    ]


def product_problems(n: int, *, seed: int = 0) -> list[Problem]:
    """The addition paper's multiplications: `axb` with factors from 2 to 99 and a three-digit product."""
    check_count("n", n, limits.PROMPTS)
    return _take(n, _shuffled(range(2, 100), "x", seed), lambda p: p.answer in numbers(3))


def structure(problem: Problem) -> str:
    """The paper's three forms, in which `a` is the larger operand."""
    return "a+a" if problem.a == problem.b else "a+b" if problem.a > problem.b else "b+a"


def structure_problems(each: int, *, digits: int = 2, seed: int = 0) -> list[Problem]:
    """Up to `each` problems of every form. Only 90 of the form `a+a` have two digits."""
    unequal = sample_problems(each, digits=digits, where=lambda p: p.a > p.b > 0, seed=seed)
    span = range(max(1, numbers(digits).start), numbers(digits).stop)
    doubles = random.Random(seed).sample(span, min(each, len(span)))
    return [*unequal, *(Problem(p.b, p.a) for p in unequal), *(Problem(a, a) for a in doubles)]


def _shuffled(span: range, op: str, seed: int) -> Iterator[Problem]:
    """Every problem over `span` once, in random order: a Fisher-Yates shuffle that stores only its swaps."""
    check_choice("operator", op, "+-x*")
    rng, size = random.Random(seed), len(span) ** 2
    moved: dict[int, int] = {}
    for i in range(size):
        j = rng.randrange(i, size)
        a, b = divmod(moved.get(j, j), len(span))
        moved[j] = moved.pop(i, i)
        yield Problem(span[a], span[b], op)


def _take(n: int, stream: Iterator[Problem], wanted: Callable[[Problem], object]) -> list[Problem]:
    found: list[Problem] = []
    misses = 0
    for problem in stream:
        misses += 1
        if wanted(problem):
            found.append(problem)
            misses = 0
        if len(found) == n:
            break
        if misses > _PATIENCE:
            raise InputError(f"fewer than one problem in {_PATIENCE:,} meets the condition: build them directly.")
    if not found:
        raise InputError("no problem meets the condition.")
    return found
