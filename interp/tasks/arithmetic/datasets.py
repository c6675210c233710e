"""Seeded sets of distinct problems. Where fewer exist than are asked for, all of them are returned."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator

from interp.core import limits
from interp.core.arguments import checked
from interp.core.errors import InputError, check_choice, check_count
from interp.tasks.arithmetic.places import MAX_DIGITS, n_digits, sign
from interp.tasks.arithmetic.problem import Operator, Problem, carry_or_borrow

# A search gives up after this many problems in a row that do not meet its condition.
_PATIENCE = 1_000_000


def numbers(digits: int) -> range:
    """The numbers with exactly this many digits."""
    check_count("digits", digits, MAX_DIGITS)
    return range(0 if digits == 1 else 10 ** (digits - 1), 10**digits)


@checked
def sample_problems(
    n: int,
    *,
    digits: int = 3,
    op: Operator = "+",
    answer_digits: int | None = None,
    where: Callable[[Problem], object] | None = None,
    seed: int = 0,
) -> list[Problem]:
    """Draw uniformly from the problems whose operands both have `digits` digits.

    Args:
        n: How many to draw. With the same seed, a smaller sample is the start of a larger one.
        digits: The length of each operand.
        op: The operator. About half of all subtractions have a negative answer.
        answer_digits: Keep only answers of this length that are not negative.
        where: Any further condition on a problem.
        seed: Chooses the problems.
    """
    check_count("n", n, limits.PROMPTS)
    answers = numbers(answer_digits) if answer_digits else None
    return _take(
        n,
        _shuffled(numbers(digits), op, seed),
        lambda p: (answers is None or p.answer in answers) and (where is None or where(p)),
    )


@checked
def carry_problems(n: int, *, digits: int = 3, seed: int = 0) -> list[Problem]:
    """Sums in which every pattern of carries is equally common.

    Each place is therefore balanced, and no place's carry tells anything about another's.

    Args:
        n: How many problems to draw. This is rounded down to a multiple of the 2**digits patterns.
        digits: The length of each operand.
        seed: Chooses the problems.
    """
    check_count("digits", digits, 8)
    return _balanced(n, _shuffled(numbers(digits), "+", seed), columns=digits)


@checked
def borrow_problems(n: int, *, digits: int = 3, seed: int = 0) -> list[Problem]:
    """Subtractions with no negative answer, in which every pattern of borrows is equally common.

    Args:
        n: How many problems to draw. This is rounded down to a multiple of the 2**(digits-1) patterns.
        digits: The length of each operand.
        seed: Chooses the problems.
    """
    check_count("digits", digits, 8, least=2)
    subtractions = (problem for problem in _shuffled(numbers(digits), "-", seed) if problem.answer >= 0)
    return _balanced(n, subtractions, columns=digits - 1)


@checked
def sum_problems(totals: Iterable[int], each: int, *, seed: int = 0) -> list[Problem]:
    """Sums with given answers, and positive addends of any length.

    Args:
        totals: The answers.
        each: How many problems to draw for each answer.
        seed: Chooses the addends.
    """
    check_count("each", each, limits.PROMPTS)
    rng = random.Random(seed)
    problems = []
    for total in totals:
        addends = range(1, check_count("a total", total, 10**MAX_DIGITS, least=2))
        problems += [Problem(a, total - a) for a in rng.sample(addends, min(each, len(addends)))]
    return problems


@checked
def product_problems(n: int, *, seed: int = 0) -> list[Problem]:
    """The addition paper's multiplications: `axb` with factors from 2 to 99 and a three-digit product.

    Args:
        n: How many to draw.
        seed: Chooses the problems.
    """
    check_count("n", n, limits.PROMPTS)
    return _take(n, _shuffled(range(2, 100), "x", seed), lambda p: p.answer in numbers(3))


@checked
def structure(problem: Problem) -> str:
    """A problem's form, of the addition paper's three: `a+b`, `b+a` or `a+a`, where `a` is the larger operand.

    Args:
        problem: The problem.
    """
    if problem.a == problem.b:
        return "a+a"
    return "a+b" if problem.a > problem.b else "b+a"


@checked
def structure_problems(each: int, *, digits: int = 2, seed: int = 0) -> list[Problem]:
    """Sums of each of the three forms that `structure` names.

    Args:
        each: The most problems of each form. Only 90 of the form `a+a` have two digits.
        digits: The length of each operand.
        seed: Chooses the problems.
    """
    unequal = sample_problems(each, digits=digits, where=lambda p: p.a > p.b > 0, seed=seed)
    span = range(max(1, numbers(digits).start), numbers(digits).stop)
    doubles = random.Random(seed).sample(span, min(each, len(span)))
    return [*unequal, *(Problem(p.b, p.a) for p in unequal), *(Problem(a, a) for a in doubles)]


def others_like(problems: list[Problem], n: int, seed: int) -> list[Problem]:
    """Problems with the first one's operator, width and kind of answer, that share no operand pair with any."""
    like, taken = problems[0], {problem.operands for problem in problems}

    def fits(problem: Problem) -> bool:
        alike = (sign(problem.answer), n_digits(problem.answer)) == (sign(like.answer), n_digits(like.answer))
        return alike and problem.operands not in taken

    return sample_problems(n, digits=like.width, op=like.op, where=fits, seed=seed)


def _shuffled(span: range, op: Operator, seed: int) -> Iterator[Problem]:
    """Every problem over `span` once, in random order: a Fisher-Yates shuffle that stores only its swaps."""
    check_choice("operator", op, Operator)
    rng, size = random.Random(seed), len(span) ** 2
    moved: dict[int, int] = {}
    for i in range(size):
        j = rng.randrange(i, size)
        a, b = divmod(moved.get(j, j), len(span))
        moved[j] = moved.pop(i, i)
        yield Problem(span[a], span[b], op)


def _balanced(n: int, stream: Iterator[Problem], columns: int) -> list[Problem]:
    """Equally many problems for each pattern of carries, or of borrows, in the lowest columns."""
    patterns = list(itertools.product((0, 1), repeat=columns))
    each = check_count("n", n, limits.PROMPTS, least=len(patterns)) // len(patterns)
    bins: dict[tuple[int, ...], list[Problem]] = {pattern: [] for pattern in patterns}
    unfilled = len(patterns)
    for problem in stream:
        found = bins[tuple(carry_or_borrow(problem, place) for place in range(columns))]
        found.append(problem)
        if len(found) == each:
            unfilled -= 1
        if not unfilled:
            break
    return [problem for row in zip(*bins.values(), strict=False) for problem in row]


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
