"""One arithmetic problem, with its carries and digits."""

from dataclasses import dataclass

from interp.errors import InputError, check_choice, check_count

_GROUPS = ("thousands", "millions", "billions", "trillions", "quadrillions", "quintillions")
PLACES = ("ones", "tens", "hundreds", *(p + g for g in _GROUPS for p in ("", "ten-", "hundred-")))
MAX_DIGITS = 18
OPERATORS = ("+", "-", "x", "*")

Place = str | int
"""A place's name, or its power of ten."""


def power(place: Place) -> int:
    """0 for the ones, 1 for the tens, and so on."""
    if isinstance(place, str):
        return PLACES.index(check_choice("place", place.replace("_", "-"), PLACES))
    return check_count("a place", place, len(PLACES) - 1, least=0)


def digit_of(number: int, place: Place) -> int:
    return abs(number) // 10 ** power(place) % 10


def with_digit(number: int, place: Place, digit: int) -> int:
    """A non-negative `number` with one digit replaced."""
    return number + (digit - digit_of(number, place)) * 10 ** power(place)


@dataclass(frozen=True, order=True)
class Problem:
    """`a op b`, on non-negative whole numbers. `x` and `*` both multiply, and are shown as given."""

    a: int
    b: int
    op: str = "+"

    def __post_init__(self) -> None:
        for name in ("a", "b"):
            operand = check_count(f"operand {name}", getattr(self, name), 10**MAX_DIGITS - 1, least=0)
            object.__setattr__(self, name, operand)  # a numpy integer would overflow
        check_choice("operator", self.op, OPERATORS)

    def __str__(self) -> str:
        return f"{self.a}{self.op}{self.b}"

    @property
    def answer(self) -> int:
        return {"+": self.a + self.b, "-": self.a - self.b}.get(self.op, self.a * self.b)

    @property
    def operands(self) -> tuple[int, int]:
        """The unordered operand pair, by which every split is made."""
        return min(self.a, self.b), max(self.a, self.b)

    @property
    def width(self) -> int:
        """The number of digits in the longer operand."""
        return len(str(max(self.a, self.b)))

    @property
    def n_carries(self) -> int:
        return sum(self.carry(place) for place in range(self.width))

    def digit(self, place: Place, of: str = "answer") -> int:
        """A digit of the answer, or of `a` or `b`. It is 0 beyond the number's length."""
        return digit_of(getattr(self, check_choice("number", of, ("answer", "a", "b"))), place)

    def column(self, place: Place) -> int:
        """The sum of the two operand digits at `place`, without the incoming carry."""
        return digit_of(self.a, place) + digit_of(self.b, place)

    def carry(self, place: Place) -> int:
        """The carry out of the column at `place`, incoming carry included."""
        if self.op != "+":
            raise InputError(f"{self} has no carries: they are defined for addition only.")
        unit = 10 ** (power(place) + 1)
        return (self.a % unit + self.b % unit) // unit
