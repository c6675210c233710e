"""The route from a carrying column's two digits to the digit of the answer that receives the carry."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pandas as pd

import interp
from interp.studies.claims import CAUSAL, Verdict, above, all_of, clears, weakest
from interp.studies.common.addition import carrying_places
from interp.studies.common.causal import SplitSums, TooFew, by_place, split_sums, unless_too_few
from interp.studies.components import circuit_neurons, circuit_paths
from interp.studies.components.circuit_summary import READING, charts, diagram, findings

MOST_NODES, FAITHFUL = 100, 0.9
CAPTIONS = {
    "main": "Look for how few nodes bring the curve near 1, while both broken lines stay near 0.",
    "diagram": "Look for the arrows, which run from the column's digits through one head to the slot. Darker nodes "
    "matter more.",
    "paths": "Look for whether the digits reach the head through its values or its keys, and where its output goes.",
    "neurons": "Look for a single neuron with most of the effect. It may pass on the two digits, and not their carry.",
    "responses": "Look for a steady rise with the column's sum, or a jump between 9 and 10, which would be a carry.",
}


@interp.study(topic=CAUSAL, captions=CAPTIONS)
@unless_too_few("place", "nodes", "faithfulness", "low", "high", "random")
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Flip a carry and nothing else in the answer. Rank the nodes on some pairs, and test the best on others.

    Then take the main head, which is the highest-ranked at the slot, and trace the paths into and out of it. Name the
    neurons that matter most in the circuit's MLPs at the slot, and record how they respond to the column's sum.
    """
    sums = split_sums(model, settings)
    if not carrying_places(sums.pool):
        raise TooFew("One-digit answers receive no carry.")
    found: dict[str, dict[str, pd.DataFrame]] = defaultdict(dict)
    meta = {}
    for place in carrying_places(sums.pool):
        n_test = settings.pairs or settings.by_preset(24, 200)
        choosing = carry_flips(sums, sums.fit, place, min(n_test, settings.by_preset(16, 100)))
        test = carry_flips(sums, sums.test, place, n_test, apart_from=choosing)
        with interp.reusing_runs(model):
            own, meta[place] = circuit_of(sums, place, choosing, test)
        for name, table in own.items():
            found[name][place] = table
        interp.advance_study(0.95 / len(carrying_places(sums.pool)))

    tables = {name: by_place(each) for name, each in found.items()}
    tables["neurons"], tables["responses"] = circuit_neurons.with_responses(sums, tables["neurons"])
    tables = {name: table.assign(carry=table.place + " carry") for name, table in tables.items()}
    table = tables.pop("curve")
    sentences = findings(table, tables, meta)
    return interp.Result("circuit", table, {**sums.meta, "places": meta}, tables, charts(), sentences, READING)


def circuit_of(
    sums: SplitSums, place: str, choosing: list[Any], test: list[Any]
) -> tuple[dict[str, pd.DataFrame], dict[str, Any]]:
    """One carry's tables, and its counts of nodes and pairs."""
    settings = sums.settings
    options: dict[str, Any] = {"target": FAITHFUL, "seed": settings.seed, **settings.format}
    if settings.preset == "quick":
        options |= {"sizes": (10, 50, MOST_NODES), "draws": 2}
    search = interp.patching.find_circuit(sums.model, choosing, test=test, **options)
    ranking = search.tables["ranking"]
    ranking = ranking.assign(at_slot=ranking.position.isin(search.meta["slots"]))
    head = next(ranking[ranking.at_slot & (ranking.component == "head")].itertuples())
    nodes = ranking[ranking.in_circuit]

    paths = circuit_paths.trace(sums, test[: settings.by_preset(16, 50)], place, head, nodes)
    tables = {
        "curve": search.table,
        "ranking": ranking,
        "pairs": search.tables["pairs"],
        "paths": paths,
        "diagram": diagram(ranking, paths, place),
        "knockout": circuit_paths.knock_out(sums, test, place, head),
        "neurons": circuit_neurons.strongest(sums, choosing, test, place, ranking),
    }
    return tables, {key: search.meta[key] for key in ("n_nodes", "n_candidates", "n_train", "n", "nodes", "target")}


def carry_flips(
    sums: SplitSums, problems: list[interp.Problem], place: str, n: int, apart_from: Sequence[Any] = ()
) -> list[Any]:
    """Pairs in which both digits of a column change, and its sum by ten. So the answers differ in one digit.

    A source is made from its base, so it can cross a split. No sum here has the operands of one in `apart_from`.
    """
    options: dict[str, Any] = {"template": sums.settings.template, "seed": sums.settings.seed}
    drawn = interp.digit_pairs(problems, place, 2 * n, flip_carry=True, keep_digit=True, **options)
    taken = {problem.group for pair in apart_from for problem in pair}
    return sums.usable([pair for pair in drawn if not taken & {problem.group for problem in pair}]).pairs[:n]


@run.claim(
    f"At most {MOST_NODES} heads and MLPs, each at one position, pass on a change in a column's digits that flips its "
    "carry.",
    rule=f"With every other head and MLP writing what it does for the opposite carry, the {MOST_NODES} highest-ranked "
    f"keep {FAITHFUL} of the logit difference on held-out pairs. Random nodes keep less, and so do the same MLPs with "
    "other heads. The pairs move the column's sum by ten, so the route may serve the two digits and not the carry "
    "alone.",
    by_layer=False,
)
def a_small_circuit_passes_the_carry_on(result: interp.Result) -> Verdict:
    verdicts = []
    for row in result.table[result.table.nodes <= MOST_NODES].groupby("place").tail(1).itertuples():
        control = max(row.random_high, row.other_heads_high)
        outcome = weakest([above(row.low, row.high, FAITHFUL), clears(row.low, control)])
        controls = f"random {row.random:z.2f}, other heads {row.other_heads:z.2f}"
        verdicts.append(Verdict(outcome, f"{row.place}: {row.faithfulness:.2f} with {row.nodes} nodes ({controls})"))
    return all_of(verdicts)
