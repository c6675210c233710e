"""The prompt that a run uses when it is given no template: the paper's, unless another is clearly better."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import interp
from interp.core.names import DEFAULT_TEMPLATE
from interp.measures.templates import described
from interp.studies.common.addition import sampled_problems
from interp.studies.common.phrases import percent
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
    chosen, note = settings, f"That is the addition paper's prompt, which gets {percent(accuracy)} of {tried_on} right"
    if accuracy <= 1 - CLEAR_LEAD:
        chat = settings.chat or (None if may_add_chat else False)
        # A prompt can lead only through the problems that the paper's gets wrong, so those screen the others.
        missed = [problem for problem, right in zip(problems, papers, strict=True) if not right]
        tried = interp.best_template(model, missed, chat=chat, **options).table
        hopeful = tried[(tried.accuracy * len(missed) / len(problems)).round(9) >= CLEAR_LEAD]
        outcomes = {
            (template, is_chat): interp.solves(
                model, problems, exact_tokens=True, template=template, chat=is_chat, **options
            )
            for template, is_chat in hopeful[["template", "chat"]].to_numpy(object).tolist()
        }
        note += f". None of {len(tried) - 1} others does clearly better"
        if outcomes:
            (template, is_chat), right = max(outcomes.items(), key=lambda one: sum(one[1]))
            lead, low, _ = interp.intervals.rate_change("lead", right, papers, groups=problems).values()
            if round(lead, 9) >= CLEAR_LEAD and low > 0:
                chosen = replace(settings, template=template, chat=is_chat)
                note = (
                    f"That prompt is the best of {len(tried)}: it gets {percent(sum(right) / len(right))} of "
                    f"{tried_on} right, and the addition paper's {percent(accuracy)}"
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
