"""The route from a carrying column's two digits to the digit of the answer that receives the carry."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

import interp
from interp.studies.claims import CAUSAL, UNSURE, Verdict, above, all_of, clears, weakest
from interp.studies.common.addition import carrying_places
from interp.studies.common.causal import SplitSums, TooFew, by_place, split_sums, unless_too_few
from interp.studies.common.phrases import percent
from interp.studies.common.slopes import LEAST_SHARE
from interp.studies.components import circuit_parts
from interp.studies.components.circuit_parts import BOTH_DIGITS, MATCHED, TOGETHER

MOST_NODES, FAITHFUL = 100, 0.9
CAPTIONS = {
    "main": "Look for how few nodes bring the curve near 1, while both broken lines stay near 0.",
    "diagram": "Look for the arrows, which run from the column's digits through one head to the answer. Darker nodes "
    "matter more.",
    "paths": "Look for whether the digits reach the head through its values or its keys, and where its output goes.",
    "neurons": "Look for a single neuron with most of the effect. It may pass on the two digits, and not their carry.",
    "responses": "Look for a steady rise with the column's sum, or a jump between 9 and 10, which would be a carry.",
}
READING = (
    "A node is one head or MLP at one position. Faithfulness is the share of the logit difference between two answers "
    "that is left when only the circuit sees the real sum, and every other node writes what it does for a sum with the "
    "opposite carry. So the circuit is what passes the difference on. Whatever both sums need, such as finding the "
    "column, is not in it. In the diagram each line is a position's residual stream, and the heads move things "
    "between lines. The pairs change both digits of the column, so this is a route for those digits. It is the "
    "carry's alone only if its neurons stay level while the column's sum changes on one side of 10."
)
IN_ONE_TOKEN = (
    "One token holds each operand, and one the whole answer. So what is said here of a column's digits is measured on "
    "the operands' whole tokens, and the pairs' answers are 10 or 100 apart whether or not the model has a carry."
)
_WEAKEST_ARROW = 0.05
_VARIABLES = {"r2_column_sum": "the column's sum", "r2_carry": "the carry", "r2_digit": "the digit that receives it"}


@interp.study(topic=CAUSAL, captions=CAPTIONS)
@unless_too_few("place", "nodes", "faithfulness", "low", "high", "random")
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Flip a carry and nothing else in the answer. Rank the nodes on some pairs, and test the best on others.

    Then take the main head, which ranks highest at the answer position, and trace the paths into and out of it. Name
    the neurons that matter most in the circuit's MLPs there, and record how they respond to the column's sum.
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
    tables["neurons"], tables["responses"] = circuit_parts.with_responses(sums, tables["neurons"])
    tables = {name: table.assign(carry=table.place + " carry") for name, table in tables.items()}
    table = tables.pop("curve")
    sentences = findings(table, tables, meta) + [IN_ONE_TOKEN] * sums.one_token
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

    paths = circuit_parts.trace(sums, test[: settings.by_preset(16, 50)], place, head, nodes)
    tables = {
        "curve": search.table,
        "ranking": ranking,
        "pairs": search.tables["pairs"],
        "paths": paths,
        "diagram": diagram(ranking, paths, place, sums.one_token),
        "knockout": circuit_parts.knock_out(sums, test, place, head),
        "neurons": circuit_parts.strongest_neurons(sums, choosing, test, place, ranking),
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


def diagram(ranking: pd.DataFrame, paths: pd.DataFrame, place: str, one_token: bool) -> pd.DataFrame:
    """The rows to draw: the circuit's nodes, each position's strongest path into the main head, and its paths out."""
    is_drawn = paths.to_layer.notna() & (paths.effect.abs() >= _WEAKEST_ARROW) & (paths.position != BOTH_DIGITS)
    arrows = paths[is_drawn].sort_values("effect", key=abs).groupby(["position", "end"]).tail(1)
    which = ["layer", "component", "head", "name", "position"]
    is_main_head = ranking.index == ranking.index[ranking.at_slot & (ranking.component == "head")][0]
    nodes = ranking[ranking.in_circuit | is_main_head]
    embeddings = arrows[arrows.component == "embedding"][which]
    arrows = arrows[[*which, "to_layer", "to_position", "to_head"]].assign(score=arrows.effect)
    table = pd.concat([nodes[[*which, "score"]], embeddings, arrows], ignore_index=True)
    table["token"] = table.position.map(ranking.groupby("position").token.first())
    slot = f"predicts the {'answer' if one_token else f'{interp.Feature.carry(place).place} digit'}"
    return table.replace(dict.fromkeys(ranking.position[ranking.at_slot], slot))


def findings(table: pd.DataFrame, tables: Mapping[str, pd.DataFrame], meta: Mapping[str, Any]) -> list[str]:
    sentences = []
    for row in table[table.chosen].itertuples():
        own = {name: rows[rows.place == row.place] for name, rows in tables.items()}
        sentences += [_circuit(row, own["ranking"], meta[row.place]), _head(own["paths"], own["knockout"])]
        sentences.append(_neurons(own["neurons"]))
    return sentences


def _circuit(row: Any, ranking: pd.DataFrame, meta: Mapping[str, Any]) -> str:
    n_mlps = (ranking[ranking.in_circuit].component == "mlp").sum()
    sentence = (
        f"Where the {row.place} column's digits change its sum by ten, and so flip its carry, {row.nodes} of "
        f"{meta['n_nodes']:,} nodes, {n_mlps} of them MLPs, have a faithfulness of {row.faithfulness:.2f} "
        f"({row.low:.2f} to {row.high:.2f}) on {row.n} held-out pairs, and give the right token in "
        f"{percent(row.top_token)}. Random nodes have {row.random:z.2f}, and the same MLPs with other heads "
        f"{row.other_heads:z.2f}. Removing the circuit loses {row.lost:.2f}, and removing one random set "
        f"{row.lost_to_random:z.2f}."
    )
    if row.train < meta["target"]:
        sentence += f" No size that was tried reaches {meta['target']} on the pairs that rank the nodes."
    return sentence


def _head(paths: pd.DataFrame, knockout: pd.DataFrame) -> str:
    name, (blocked, control) = knockout["name"].iloc[0], knockout.accuracy
    values, keys = paths[paths.position == BOTH_DIGITS].effect
    out = paths[(paths["name"] == name) & paths.to_head.isna()]
    onward = "; ".join(f"to {row.end}, {row.effect:z.2f}" for row in out.itertuples())
    return (
        f"The main head, which is the highest-ranked at the answer position, is {name}. On {paths.n.iloc[0]} pairs, "
        f"the column's two digits have an effect of {values:z.2f} through its values, and {keys:z.2f} through its "
        f"keys. The paths out of it have these effects: {onward}. With its attention to those digits blocked, "
        f"{percent(blocked)} of {knockout.n.iloc[0]} solved sums stay right, and with other positions blocked "
        f"{percent(control)}."
    )


def _neurons(neurons: pd.DataFrame) -> str:
    first, effect = neurons.iloc[0], neurons.set_index("name").effect
    explained = ", ".join(f"{first[column]:z.2f} for {variable}" for column, variable in _VARIABLES.items())
    return (
        f"The strongest neuron found at the answer position is {first['name']}, with an effect of {first.effect:z.2f} "
        f"on held-out pairs. Its activation's held-out R² is {explained}. The top {neurons.neuron.count()} together "
        f"have an effect of {effect[TOGETHER]:z.2f}, and a random change as large as patching their whole MLPs "
        f"{effect[MATCHED]:z.2f}. Where the carry stays the same, the strongest follows the column's sum with a slope "
        f"of {_slopes(first)}. A line through the column's sum gives 1, and the carry alone 0."
    )


def _slopes(neuron: pd.Series) -> str:
    return " and ".join(f"{neuron.get(side, math.nan):z.2f} {side} 10" for side in ("below", "above"))


def charts() -> list[interp.charts.Chart]:
    effect = {"effect": "effect (0 base, 1 source)"}
    return [
        interp.charts.Curves(
            x="nodes",
            y="faithfulness",
            references=["random", "other_heads"],
            panels=["carry"],
            limits=None,
            log_x=True,
            title="What the highest-ranked nodes keep of the logit difference, on held-out pairs",
            labels={"random": "random nodes", "other_heads": "the same MLPs, with other heads"},
        ),
        interp.charts.Diagram(
            name="diagram",
            table="diagram",
            value="score",
            panels=["carry"],
            title="The route of each carrying column's digits",
            labels={"score": "integrated-gradients score", "arrow": "path into or out of the main head, by its effect"},
        ),
        interp.charts.Dots(
            name="paths",
            table="paths",
            x="effect",
            y="path",
            panels=["carry"],
            title="Paths into the main head, out of it, and to the logits",
            labels=effect,
        ),
        interp.charts.Dots(
            name="neurons",
            table="neurons",
            x="effect",
            y="name",
            panels=["carry"],
            title="The strongest neurons at the answer position, patched on held-out pairs",
            labels=effect,
        ),
        interp.charts.Curves(
            name="responses",
            table="responses",
            x="column_sum",
            y="response",
            hue=["name"],
            panels=["carry"],
            limits=None,
            title="Those neurons' activations, by the sum of the column's two digits",
            labels={"response": "activation (standard deviations)"},
        ),
    ]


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


@run.claim(
    "The activation of the strongest neuron on that route follows the carry alone, and not the column's sum.",
    rule="Patched alone on held-out pairs, the neuron gives most of the effect. On each side of 10, "
    f"leaving out columns of 8 to 11, its activation changes with the column's sum by less than {LEAST_SHARE} of what "
    "a line would give. It fails if the change is more than that on either side, whatever its effect.",
    by_layer=False,
)
def main_neuron_holds_the_carry_alone(result: interp.Result) -> Verdict:
    verdicts = []
    for _, neuron in result.tables["neurons"].groupby("place", sort=False).head(1).iterrows():
        outcomes = [UNSURE] * (not neuron.low >= 0.5)
        for side in ("below", "above"):
            low, high = (neuron.get(f"{side}_{end}", math.nan) for end in ("low", "high"))
            outcomes += [above(-high, -low, -LEAST_SHARE), above(low, high, -LEAST_SHARE)]
        verdicts.append(Verdict(weakest(outcomes), f"{neuron.place}, {neuron['name']}: {_slopes(neuron)}"))
    return all_of(verdicts)
