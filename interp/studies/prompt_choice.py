"""The prompt that a run uses when it is given no template: the paper's, unless another is clearly better."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import interp
from interp.core.names import DEFAULT_TEMPLATE
from interp.measures.templates import described
from interp.studies.common.addition import sampled_problems
from interp.studies.settings import CHOICE, Settings
from interp.tasks.arithmetic.datasets import others_like

N_PROBLEMS = 100
CLEAR_LEAD = 0.1
"""Another prompt must lead by this much, and beyond sampling error."""


@dataclass(frozen=True)
class PromptChoice:
    settings: Settings
    """The settings to run with."""
    meta: Mapping[str, Any] = field(default_factory=dict)
    """What a result records of the choice. It is empty if there was none to make."""


def choose_prompt(model: interp.Model, settings: Settings, *, may_add_chat: bool) -> PromptChoice:
    """Compare the prompts of `best_template` on problems that no study tests."""
    options: dict[str, Any] = {"bos": settings.bos, "cache": settings.cache}
    try:
        problems = _other_problems(settings)
    except interp.InputError:
        return _recorded(settings, settings, "No other was tried, since no problems like these are left to choose on")
    try:
        papers = interp.solves(model, problems, exact_tokens=True, chat=settings.chat, **options)
    except (interp.InputError, interp.ModelError):  # a study that needs this prompt will say what is wrong
        return PromptChoice(settings)
    accuracy = sum(papers) / len(papers)
    tried_on = f"{len(problems)} other problems"
    chosen, note = settings, f"That is the addition paper's prompt, which gets {accuracy:.0%} of {tried_on} right"
    if accuracy <= 1 - CLEAR_LEAD:
        chat = settings.chat or (None if may_add_chat else False)
        tried = interp.best_template(model, problems, chat=chat, **options)
        best, outcomes = tried.table.iloc[0], tried.tables["problems"]
        right = outcomes.right[outcomes.prompt == best.prompt]
        lead, low, _ = interp.intervals.rate_change("lead", right, papers, groups=problems).values()
        note += f". None of {len(tried.table) - 1} others does clearly better"
        if round(lead, 9) >= CLEAR_LEAD and low > 0:
            chosen = replace(settings, template=best.template, chat=bool(best.chat))
            note = (
                f"That prompt is the best of {len(tried.table)}: it gets {best.accuracy:.0%} of {tried_on} right, and "
                f"the addition paper's {accuracy:.0%}"
            )
    return _recorded(settings, chosen, note)


def _recorded(asked: Settings, chosen: Settings, why: str) -> PromptChoice:
    note = f"The prompt is {described(str(chosen.template), chosen.chat)}. {why}."
    return PromptChoice(chosen, {CHOICE: {"asked": {"template": DEFAULT_TEMPLATE, "chat": asked.chat}, "note": note}})


def _other_problems(settings: Settings) -> list[interp.Problem]:
    """Problems like the user's or like the sampled ones, which share no operands with those that are tested."""
    own = sorted(problem for problem in settings.own_problems if problem.op in settings.operators)
    if own:
        return others_like([own[len(own) // 2], *own], N_PROBLEMS, settings.seed)
    tested = sampled_problems(
        settings, max(settings.n or 0, settings.by_preset(1000, 4000 if settings.op in "+-" else 2500))
    )
    return others_like(tested, N_PROBLEMS, settings.seed)
