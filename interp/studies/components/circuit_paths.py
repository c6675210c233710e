"""What feeds a circuit's main head, and what reads it."""

from typing import Any

import pandas as pd

import interp
from interp.studies.common.causal import SplitSums, slot_of

N_SENDERS, N_READERS = 4, 2
BOTH_DIGITS = "both digits"


def trace(sums: SplitSums, pairs: list[Any], place: str, head: Any, nodes: pd.DataFrame) -> pd.DataFrame:
    """A row for each path. Those into the head may pass through MLPs. Those out of it are direct, but for one.

    `head` is a row of the ranking, and `nodes` are the circuit's rows, from the highest-ranked down.
    """
    tokens = interp.tokens(sums.model, pairs[0][1], **sums.settings.format)
    own, digits = (head.layer, head.head), [f"a.{place}", f"b.{place}"]
    earlier = nodes[nodes.layer < head.layer]
    later_mlps = nodes[nodes.at_slot & (nodes.component == "mlp") & (nodes.layer >= head.layer)]

    def paths(end: str, position: str, **options: Any) -> pd.DataFrame:
        table = interp.patching.path_patch(
            sums.model, pairs, seed=sums.settings.seed, **options, **sums.settings.format
        ).table
        where = "the slot" if position == head.position else position
        return table.assign(position=position, end=end, path=table["name"] + f" at {where} \N{RIGHTWARDS ARROW} {end}")

    into = []
    for digit in digits:
        label = slot_of(tokens, digit).label
        senders = ["embedding", *_senders(earlier[earlier.position == label].head(N_SENDERS))]
        into.append(paths("its values", label, to=("v", *own), at=digit, senders=senders))
    for end, site in (("its values", "v"), ("its keys", "k")):
        into.append(paths(end, BOTH_DIGITS, to=(site, *own), at=digits, senders="embedding"))
    if senders := _senders(earlier[earlier.at_slot].head(N_SENDERS)):
        into.append(paths("its queries", head.position, to=("q", *own), senders=senders))

    itself = ("head", *own)
    out = [
        paths(f"the MLP of layer {layer}", head.position, to=("mlp", layer), senders=itself, freeze_mlps=True).assign(
            to_layer=layer
        )
        for layer in sorted(later_mlps.layer.head(N_READERS))
    ]
    out.append(paths("the logits through MLPs", head.position, senders=itself))
    out.append(paths("the logits directly", head.position, senders=[itself, *_senders(later_mlps)], freeze_mlps=True))
    table = pd.concat([pd.concat(into).assign(to_layer=head.layer, to_head=head.head), *out], ignore_index=True)
    return table.assign(to_position=head.position).astype({"to_layer": "Int64", "to_head": "Int64"})


def _senders(nodes: pd.DataFrame) -> list[Any]:
    return [("mlp", n.layer) if n.component == "mlp" else ("head", n.layer, n.head) for n in nodes.itertuples()]


def knock_out(sums: SplitSums, pairs: list[Any], place: str, head: Any) -> pd.DataFrame:
    """Accuracy on solved sums when the head may not attend from the slot to the column's digits, or to two others."""
    settings, problems = sums.settings, list(dict.fromkeys(base for base, _ in pairs))
    digits, slot = [f"a.{place}", f"b.{place}"], interp.Feature.carry(place).at
    knockout = interp.patching.Knockout(layers=head.layer, heads=head.head, at=slot, to=digits)
    variants = {"the column's digits": knockout, "other positions": knockout.matched(settings.seed)}
    table = interp.patching.measure(sums.model, problems, variants, metric="accuracy", **settings.format).table
    return table.assign(name=head.name).rename(columns={"value": "accuracy"})[
        ["name", "variant", "n", "accuracy", "low", "high", "patch_size"]
    ]
