"""Counterfactual (base, source) pairs, made from the arithmetic alone.

Both problems of a pair have operands and answers of the same lengths. Each function returns at most
`n` distinct pairs, and uses every base once before it uses any twice.
"""

import random
from collections.abc import Callable, Iterable, Iterator

from interp import limits
from interp.errors import InputError, as_list, check_choice, check_count
from interp.tasks.arithmetic.features import Feature, with_operand_digit
from interp.tasks.arithmetic.problem import Place, Problem, digit_of, power, with_digit

Pair = tuple[Problem, Problem]

_SOURCES_TRIED = 200


def as_pairs(pairs: Iterable[Pair]) -> list[Pair]:
    listed = as_list("pairs", pairs)
    for pair in listed:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(isinstance(p, Problem) for p in pair)):
            raise InputError(f"a pair must be (base, source), two Problems, not {pair!r}.")
    return [(base, source) for base, source in listed]


def feature_pairs(
    problems: Iterable[Problem], feature: Feature, n: int, *, same: bool = False, seed: int = 0
) -> list[Pair]:
    """Pairs drawn from `problems` in which the feature differs or, as a control, is the `same`.

    Where it differs, the counterfactual answer departs from the base's in the feature's digit alone,
    and the source has a third digit there. So keeping the base's answer, copying the source's and
    using the source's feature can be told apart.
    """
    usable = [p for p in as_list("problems", problems, Problem) if feature.applies_to(p)]
    place = feature.place

    def fits(base: Problem, source: Problem) -> bool:
        if same:
            differs = base.answer != source.answer if feature.is_output else base.digit(place) != source.digit(place)
            return feature.value(base) == feature.value(source) and differs
        answer = feature.counterfactual(base, source)
        digit = digit_of(answer, place)
        return (
            answer == with_digit(base.answer, place, digit)
            and len(str(answer)) == len(str(base.answer))
            and base.digit(place) not in (digit, source.digit(place))
            and (answer != source.answer if feature.is_output else digit != source.digit(place))
        )

    return _draw(usable, n, seed, lambda _, rng: (rng.choice(usable) for _ in range(_SOURCES_TRIED)), fits)


def digit_pairs(
    problems: Iterable[Problem],
    place: Place,
    n: int,
    *,
    operand: str = "a",
    flip_carry: bool | None = None,
    seed: int = 0,
) -> list[Pair]:
    """Pairs whose source is the base with one operand digit changed.

    `flip_carry=True` keeps pairs in which that flips the column's carry and no later one;
    False keeps those in which no carry changes.
    """
    k = power(place)

    def fits(base: Problem, source: Problem) -> bool:
        flipped = [j for j in range(base.width) if base.carry(j) != source.carry(j)]
        return flip_carry is None or flipped == ([k] if flip_carry else [])

    return _draw(as_list("problems", problems, Problem), n, seed, _one_digit_changed(operand, k), fits)


def cascade_pairs(problems: Iterable[Problem], place: Place, n: int, *, seed: int = 0) -> list[Pair]:
    """Pairs whose column at `place` sums to 9, so that a change one column down flips its carry.

    The bases are those of `problems` that have such a column.
    """
    k = power(place)
    if k == 0:
        raise InputError("nothing cascades through the ones: no carry comes into that column.")
    bases = [p for p in as_list("problems", problems, Problem) if p.column(k) == 9]
    return _draw(bases, n, seed, _one_digit_changed("a", k - 1), lambda b, s: b.carry(k) != s.carry(k))


_Sources = Callable[[Problem, random.Random], Iterator[Problem]]


def _one_digit_changed(operand: str, k: int) -> _Sources:
    check_choice("operand", operand, "ab")
    return lambda base, rng: (with_operand_digit(base, operand, k, d) for d in rng.sample(range(10), 10))


def _draw(
    bases: list[Problem], n: int, seed: int, sources: _Sources, fits: Callable[[Problem, Problem], bool]
) -> list[Pair]:
    check_count("n", n, limits.PROMPTS)
    rng = random.Random(seed)
    found: dict[Pair, None] = {}
    bases = rng.sample(bases, len(bases))
    while bases:
        fruitful = []
        for base in bases:
            for source in sources(base, rng):
                new = source != base and (base, source) not in found
                if new and _lengths(base) == _lengths(source) and fits(base, source):
                    found[base, source] = None
                    fruitful.append(base)
                    break
            if len(found) == n:
                return list(found)
        bases = fruitful
    return list(found)


def _lengths(problem: Problem) -> list[int]:
    return [len(str(number)) for number in (problem.a, problem.b, problem.answer)]
