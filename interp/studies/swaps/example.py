"""The report's worked example of a swap."""

from typing import Any

import interp
from interp.studies.common.addition import carry_in
from interp.studies.swaps.verdicts import rows_of


def worked_example(result: interp.Result) -> dict[str, Any]:
    """One swap, step by step. It is the first pair with the commoner outcome, so it is typical and not picked."""
    best = result.table[result.table.best].iloc[0]
    pairs = rows_of(result.tables["whole-answer-pairs"], best).query("differs")
    works = bool(pairs.counterfactual.mean() > 0.5)
    alike = pairs[pairs.counterfactual == works]
    pair, carry = alike.iloc[0], interp.Feature.carry(best.place)
    base, source = (
        interp.Problem(int(a), int(b)) for a, b in (pair.base_problem.split("+"), pair.source_problem.split("+"))
    )
    expected = carry.counterfactual(base, source)
    steps = [
        ["The base is the sum being worked on", *worked_column(base, best.place)],
        ["The source is another sum", *worked_column(source, best.place)],
        [
            "After the swap, the model wrote",
            f"{base.a} + {base.b} = {pair.written or '(no number)'}",
            f"The base's digits with the source's carry make {expected}.",
        ],
    ]
    predicted = "whole answer" if result.meta["one_token"] else f"{carry.place} digit"
    text = (
        f"The model reads the base. At layer {best.layer}, at the token that predicts the {predicted}, one "
        "direction of its state is overwritten with the value that it has in the source. Nothing else is touched. If "
        f"that direction holds the carry and the model uses it, the answer becomes {expected}, the counterfactual. "
        f"That is neither sum's own answer, so copying cannot give it. The answer "
        f"{'became' if works else 'did not become'} the counterfactual in {len(alike)} of the {len(pairs)} pairs that "
        "were written out, and this is the first of them."
    )
    return {"title": "What a swap is", "steps": steps, "text": text, "works": works}


def worked_column(problem: interp.Problem, place: str) -> tuple[str, str]:
    """The sum, and a sentence on whether its column at this place carries."""
    terms = [problem.digit(place, "a"), problem.digit(place, "b")] + [1] * carry_in(problem, place)
    outcome = "1 is carried" if problem.carry(place) else "nothing is carried"
    column = f"The {place} make {' + '.join(map(str, terms))} = {sum(terms)}, so {outcome}."
    return f"{problem.a} + {problem.b} = {problem.answer}", column
