"""Decimal places, and the digit that a number has at one."""

from interp.core.errors import check_choice, check_count

_GROUPS = ("thousands", "millions", "billions", "trillions", "quadrillions", "quintillions")
PLACES = ("ones", "tens", "hundreds", *(p + g for g in _GROUPS for p in ("", "ten-", "hundred-")))
MAX_DIGITS = 18

Place = str | int
"""A place's name, or its power of ten."""


def power(place: Place) -> int:
    """0 for the ones, 1 for the tens, and so on."""
    if isinstance(place, str):
        return PLACES.index(check_choice("place", place.replace("_", "-"), PLACES))
    return check_count("a place", place, len(PLACES) - 1, least=0)


def n_digits(number: int) -> int:
    return len(str(abs(number)))


def sign(number: int) -> int:
    return -1 if number < 0 else 1


def digit_of(number: int, place: Place) -> int:
    return abs(number) // 10 ** power(place) % 10


def with_digit(number: int, place: Place, digit: int) -> int:
    """`number` with one digit replaced, and its sign kept."""
    return number + sign(number) * (digit - digit_of(number, place)) * 10 ** power(place)
