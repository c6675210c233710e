"""A behaviour that depends on one number in the prompt: addition, or for a model that cannot add, greater-than."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

import interp
from interp.studies.common.addition import inability, own_sums, solved
from interp.studies.common.causal import FEWEST, TooFew
from interp.studies.number_line.number_lists import token_ids

AT = "number"
"""The position of the number's last token, which is the first at which the whole number is known."""
LEADING = "leading"
"""The position of its first token. Where a number is several tokens, that one holds nearly all of its size."""

GREATER_THAN = "The war lasted from the year 17{year:02} to the year 17"
"""The task and its metric are from Hanna et al., "How does GPT-2 compute greater-than?"."""


@dataclass(frozen=True)
class NumberTask:
    model: interp.Model
    settings: interp.Settings
    numbers: dict[interp.Prompt, int]
    """One prompt for each number. All of them serve for the fits."""
    tested: list[interp.Prompt]
    """The prompts on which the behaviour is measured."""
    metric: Callable[[torch.Tensor, Any], Any]
    meta: dict[str, Any]

    def scores(self, variants: Mapping[tuple[int, str], Any]) -> pd.DataFrame:
        """A row for each tested number under each variant, whose key is its layer and its name."""
        options: dict[str, Any] = {"metric": self.metric, "columns": ("layer", "state"), **self.settings.format}
        rows = interp.patching.measure(self.model, self.tested, variants, **options).tables["prompts"]
        numbers = np.array([self.numbers[prompt] for prompt in self.tested])
        return rows.assign(number=numbers[rows.prompt])[["layer", "state", "number", "value", "patch_size"]]


def choose_task(model: interp.Model, settings: interp.Settings) -> NumberTask:
    sums = own_sums(settings) or interp.sample_problems(2000, digits=2, seed=settings.seed)
    sums = random.Random(settings.seed).sample(sums, len(sums))
    first = min("ab", key=sums[0].prompt(settings.template).spans.__getitem__)
    by_operand = {getattr(problem, first): problem for problem in sums}
    n = settings.pairs or settings.by_preset(32, len(by_operand))
    candidates = list(by_operand.values())[: 5 * max(n, FEWEST)]
    right = solved(model, settings, candidates)
    if len(right) >= FEWEST and len(right) >= len(candidates) / 5:
        return _addition(model, settings, by_operand, first, right[: max(n, FEWEST)])
    if reason := inability(model, settings, candidates):
        return _greater_than(model, settings, reason if settings.own_problems else f"{reason} Those have two digits.")
    raise TooFew(
        f"Of {len(candidates)} sums whose first operands differ, the model solves {len(right)}. "
        f"A fifth of them, and at least {FEWEST}, are needed."
    )


def _addition(
    model: interp.Model,
    settings: interp.Settings,
    by_operand: Mapping[int, interp.Problem],
    operand: str,
    tested: Sequence[interp.Problem],
) -> NumberTask:
    """Addition, in which the number is the first operand, since its state cannot depend on the second."""
    prompts = {number: _marked(problem.prompt(settings.template), operand) for number, problem in by_operand.items()}
    answers = {}
    for problem in tested:
        prompt = prompts[getattr(problem, operand)]
        answers[prompt] = interp.tokens(model, prompt, **settings.format).query("part == 'answer'").id.tolist()

    def probability(logits: torch.Tensor, prompt: interp.Prompt) -> torch.Tensor:
        return logits.softmax(-1)[range(len(answers[prompt])), answers[prompt]].prod()

    meta = {"task": "addition", "behaviour": "the probability of the right sum", "number": "the first operand"}
    numbers = {prompts[number]: number for number in sorted(prompts)}
    return NumberTask(model, settings, numbers, list(answers), probability, meta)


def _greater_than(model: interp.Model, settings: interp.Settings, cannot_add: str) -> NumberTask:
    """Greater-than, on the years whose last two digits are a token of their own, as the answers' are."""
    tokenizer: Any = model.tokenizer
    alone = [tuple(tokenizer.encode(f"{year:02}", add_special_tokens=False)) for year in range(100)]
    year_tokens, numbers = [spelling[-1] for spelling in alone], {}
    if all(len(spelling) == 1 for spelling in alone):
        years = {_marked(interp.Prompt.from_template(GREATER_THAN, {"year": n}), "year"): n for n in range(2, 99)}
        try:
            in_place = zip(years.items(), token_ids(model, settings, years), strict=True)
        except interp.InputError as error:  # such as a toy model's short context
            raise TooFew(f"{cannot_add} Nor can it be given greater-than: {error}") from error
        numbers = {prompt: year for (prompt, year), tokenised in in_place if tokenised == alone[year]}
    if len(numbers) < 50:
        raise TooFew(f"{cannot_add} Nor can it be given greater-than, which needs a year's last two digits as a token.")

    def later_minus_earlier(logits: torch.Tensor, prompt: interp.Prompt) -> torch.Tensor:
        probability, start = logits[-1].softmax(-1)[year_tokens], numbers[prompt]
        return probability[start + 1 :].sum() - probability[: start + 1].sum()

    tested = random.Random(settings.seed).sample(list(numbers), len(numbers))
    n = max(FEWEST, settings.pairs or len(tested))
    meta = {"task": "greater-than", "behaviour": "the probability of the later years less that of the rest"}
    meta |= {"number": "the first year", "cannot_add": cannot_add, "template": GREATER_THAN}
    return NumberTask(model, settings, numbers, tested[:n], later_minus_earlier, meta)


def _marked(prompt: interp.Prompt, span: str) -> interp.Prompt:
    start, end = prompt.spans[span]
    return replace(prompt, spans={"target": (start, end), AT: (end - 1, end), LEADING: (start, start + 1)})
