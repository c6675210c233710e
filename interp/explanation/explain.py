"""`explain`: what happened on one prompt."""

from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import pandas as pd

from interp.core.arguments import checked
from interp.core.errors import InterpError
from interp.core.storage import PathLike
from interp.engine.checks.sites import check_layers
from interp.engine.fast.reuse import reusing_prefixes
from interp.engine.runner import run_provenance
from interp.explanation import reading, units
from interp.explanation.feeding import edits_as_given
from interp.explanation.focus import ENDING, TRUE_ANSWER, Focus, choose_focus
from interp.explanation.page import Explanation
from interp.explanation.patches import Patch, Patcher
from interp.explanation.question import as_question
from interp.explanation.similar import find_similar
from interp.explanation.summary import charts, findings
from interp.models.fingerprints import unchanging
from interp.models.model import Model
from interp.patching.circuits.components import Component
from interp.patching.edits.directions import Direction
from interp.results.result import Result
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.prompts import AnyPrompt, as_prompts, name_of
from interp.tokenization.encoding import encode
from interp.tokenization.positions import Format

_HEADS, _MLPS, _SWAPS = 3, 2, 2


@checked
def explain(
    model: Model,
    prompt: AnyPrompt,
    *,
    against: Any = None,
    token: int | None = None,
    reference: Sequence[AnyPrompt] | None = None,
    neurons: Result | PathLike | None = None,
    directions: Iterable[Direction | PathLike] | Direction | PathLike = (),
    seed: int = 0,
    **format: Unpack[Format],
) -> Result:
    """Explain a model's answer to one prompt. The result is a page in a notebook, and `save` writes `explain.html`.

    One token of the answer is explained, by its logit less a rival's. In a right answer that is the token with the
    smallest lead, against the runner-up. In a wrong one it is the first wrong token, against the true one.

    The table has the direct `effect` of the embedding and of each head, MLP and bias, and these sum to
    `meta["logit_diff"]`. Its column `knockout` is how far that difference falls when the part is ablated. The further
    tables are `tokens`, `lens`, `attention`, `neurons`, `plots`, `patches` and `swaps`, as far as the model and the
    prompt allow. For a wrong answer, `meta["departs_at"]` is the layer at which the lens departs from the true token.

    Args:
        model: The model.
        prompt: A problem, text such as `286+151`, or a `Prompt`. Other text needs `against`.
        against: Another answer. The prompt's own answer or, if it has none, the model's is then explained against this
            one, at the first token in which they differ.
        token: Which token of the reply to explain, counted from 1.
        reference: Prompts like this one. An ablation writes their mean, and one after which the model writes the rival
            token is the source of swaps. For a problem, the default is 48 random ones of its lengths. For another
            prompt there are none by default, and an ablation writes zeros.
        neurons: A result of the study `neurons` or of `patching.top_neurons`, or its file. The page then gives the top
            neurons' rules, and knocks out each of the study's groups.
        directions: Directions, or their files. Each is plotted and ablated at the position where it was fitted.
        seed: Chooses the reference problems and the controls.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    prompt, against = as_question(prompt, against)
    others = None if reference is None else as_prompts("reference", reference)
    if others and isinstance(prompt, Problem):
        others = [as_question(one, None)[0] for one in others]
    (encoded,) = encode(model, [prompt], **format)
    with unchanging(model), reusing_prefixes(model), edits_as_given():
        known = units.saved_neurons(model, encoded, neurons)
        by_name = units.saved_directions(model, encoded, directions)
        focus = choose_focus(model, encoded, against, token)
        patcher = Patcher(focus, find_similar(focus, others, seed), seed)
        table, tables, notes = _measure(patcher, known, by_name)
        meta = run_provenance(model, [encoded]) | _record(patcher, tables["lens"]) | {"notes": notes, "seeds": [seed]}
    return Explanation("explain", table, meta, tables, charts(table, tables, meta), findings(table, tables, meta))


def _measure(
    patcher: Patcher, known: pd.DataFrame | None, directions: dict[str, Direction]
) -> tuple[pd.DataFrame, dict[str, pd.DataFrame], list[str]]:
    """The main table, the further ones, and a sentence for each thing that is left out or needs a caveat."""
    focus, found = patcher.focus, units.Units(notes=list(patcher.similar.notes))
    tables = {"tokens": reading.token_table(focus), "lens": reading.lens_table(focus)}
    (logit_diff,) = patcher.logit_differences([[]])
    table = reading.direct_effect_table(focus, logit_diff)
    falls = {part: logit_diff - left for part, left in patcher.knockouts().items()}
    table["knockout"] = table["name"].map({str(part): fall for part, fall in falls.items()})

    heads, mlps = (_strongest(falls, kind, n) for kind, n in (("head", _HEADS), ("mlp", _MLPS)))
    direct = table[table.component == "head"].sort_values("effect", key=abs).iloc[-1]
    if _has_site(focus, "pattern", found.notes):
        looking = dict.fromkeys([*heads, Component(int(direct.layer), "head", int(direct["head"]))])
        tables["attention"] = reading.attention_table(focus, list(looking))
    if _has_site(focus, "post", found.notes):
        tables["neurons"] = units.add_neurons(found, patcher, known)
    for name, direction in directions.items():
        units.add_direction(found, patcher, name, direction)
    if found.plots:
        tables["plots"] = pd.concat(found.plots, ignore_index=True)

    patches: dict[tuple[str, str], Patch] = {("none", "no patch"): ([], None)}
    patches |= {(part.kind, str(part)): patcher.with_control(patcher.knockout(part)) for part in (*heads, *mlps)}
    patches |= found.patches
    if patcher.similar.source:
        tables["swaps"] = patcher.swaps_by_layer()
        patches |= {("swap", name): patcher.with_control(one) for name, one in patcher.strongest_swaps(_SWAPS).items()}
    return table, tables | {"patches": patcher.table(patches)}, found.notes


def _strongest(falls: dict[Component, float], kind: str, n: int) -> list[Component]:
    return sorted((part for part in falls if part.kind == kind), key=lambda part: -abs(falls[part]))[:n]


def _has_site(focus: Focus, site: str, notes: list[str]) -> bool:
    try:
        return bool(check_layers(focus.model, site, None, editing=site == "post"))
    except InterpError as error:
        notes.append(f"{'Neurons are' if site == 'post' else 'Attention is'} left out: {error}")
        return False


def _record(patcher: Patcher, lens: pd.DataFrame) -> dict[str, Any]:
    focus, source = patcher.focus, patcher.similar.source
    layer = reading.deciding_layer(focus, lens)
    departs = focus.rival_is in (TRUE_ANSWER, ENDING)
    return {
        "prompt": name_of(focus.prompt.source),
        "written": focus.reply(focus.written),
        "true_answer": focus.reply(focus.prompt.answer) if focus.prompt.answer else None,
        "is_right": focus.is_right,
        "explains_written": focus.answer[: focus.index + 1] == focus.written[: focus.index + 1],
        "follows_the_model": focus.follows_the_model,
        "token_number": focus.index + 1,
        "token": focus.text(focus.token),
        "rival": focus.text(focus.rival),
        "rival_id": focus.rival,
        "rival_is": focus.rival_is,
        "logit_diff": float(lens.logit_diff.dropna().iloc[-1]),
        "leads_from": layer,
        "departs_at": layer if departs else None,
        "n_references": len(patcher.similar.references),
        "source": source and source[0],
    }
