"""`best_template`: which ordinary prompt gets the most right answers from a model."""

from collections.abc import Iterable

import pandas as pd

from interp.core.arguments import checked
from interp.core.errors import InputError, ModelError, as_list
from interp.core.names import DEFAULT_TEMPLATE
from interp.engine.collecting import CacheLike
from interp.engine.runner import provenance
from interp.engine.scoring import solves
from interp.models.model import Model
from interp.results import intervals
from interp.results.figures.charts import Dots
from interp.results.result import Result
from interp.tasks.arithmetic.datasets import sample_problems
from interp.tasks.arithmetic.problem import Problem

PLAIN_TEMPLATES = (
    DEFAULT_TEMPLATE,
    "Calculate: {a} + {b} = ",
    "Q: {a} + {b}\nA: ",
    "What is {a}+{b}? The answer is ",
    "{a} + {b} = ",
    "{a}+{b}=",
)
CHAT_TEMPLATES = (DEFAULT_TEMPLATE, "What is {a} + {b}? Reply with only the number.")


@checked
def best_template(
    model: Model,
    problems: Iterable[Problem] | None = None,
    *,
    templates: Iterable[str] | None = None,
    chat: bool | None = None,
    bos: bool | None = None,
    seed: int = 0,
    cache: CacheLike = None,
) -> Result:
    """Try some ordinary prompts on the same problems, and give each one's `accuracy`, the best first.

    An answer counts only if the reply starts with it, as the causal tests require. The best row's accuracy is a little
    too high, since it was picked for that, so measure it again on other problems. `tables["problems"]` has every
    outcome. A prompt that cannot be fed to the model is left out, and `meta["left_out"]` says why.

    Args:
        model: The model.
        problems: The problems to ask. The default is 100 sums with three-digit operands and answers.
        templates: Your own templates, in place of the built-in six without chat and two with it. Of templates that
            tie, the earlier comes first.
        chat: Try only with the tokenizer's chat template, or only without it. By default both are tried.
        bos: Whether BOS comes first. By default, the checkpoint's tokenizer decides.
        seed: Chooses the default problems.
        cache: A `Cache` or a folder to keep the outcomes in.
    """
    default = sample_problems(100, answer_digits=3, seed=seed) if problems is None else problems
    asked = as_list("problems", default, Problem)
    own = [] if templates is None else as_list("templates", [templates] if isinstance(templates, str) else templates)
    for template in own:
        asked[0].prompt(template)  # a mistake in a template is the user's to hear of, and no reason to skip it
    plain, in_chat = own or PLAIN_TEMPLATES, own or CHAT_TEMPLATES
    candidates = [(one, False) for one in plain if not chat] + [(one, True) for one in in_chat if chat is not False]

    rows, outcomes, left_out = [], [], {}
    for template, is_chat in candidates:
        key = {"template": template, "chat": is_chat, "prompt": described(template, is_chat)}
        try:
            right = solves(model, asked, exact_tokens=True, cache=cache, template=template, chat=is_chat, bos=bos)
        except (InputError, ModelError) as reason:
            left_out[key["prompt"]] = str(reason)
            continue
        rows.append(key | {"n": len(right)} | intervals.rate("accuracy", right, groups=asked))
        outcomes += [key | {"problem": str(problem), "right": ok} for problem, ok in zip(asked, right, strict=True)]
    if not rows:
        raise InputError(f"this model can be given none of these prompts. The first: {next(iter(left_out.values()))}")

    table = pd.DataFrame(rows).sort_values("accuracy", ascending=False, kind="stable", ignore_index=True)
    best = table.iloc[0]
    finding = f"The best of {len(table)} prompts is {best.prompt}, with {best.accuracy:.0%} of {best.n} answers right."
    if not best.accuracy:
        finding = (
            f"With none of {len(table)} prompts does the model answer any of {best.n} problems rightly and at once."
        )
    meta = provenance(model, bos=bos) | {"seeds": [seed], "left_out": left_out}
    chart = Dots(x="accuracy", y="prompt", title="Accuracy with each prompt")
    return Result("templates", table, meta, {"problems": pd.DataFrame(outcomes)}, [chart], [finding])


def described(template: str, chat: bool) -> str:
    """A prompt's name in a sentence, in which its spaces and line breaks show."""
    return f"{template!r}{' in chat' if chat else ''}"
