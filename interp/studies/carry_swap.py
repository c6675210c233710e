"""Does the model use the carry? Swap it between problems, at the slot of the digit that receives it."""

import interp
from interp.studies.common.addition import carrying_places
from interp.studies.common.causal import split_sums, unless_too_few
from interp.studies.common.claims import CAUSAL, Verdict, above, all_of, claim, every_peak_reaches
from interp.studies.common.swap_protocol import swap_each
from interp.studies.common.swap_summary import COLUMNS, USED_RULE, each_is_used, swap_result


@unless_too_few(*COLUMNS)
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Put the ones and the tens carry through the swap protocol, and try each one's direction on the other."""
    sums = split_sums(model, settings)
    carries = {place: interp.Feature.carry(place) for place in carrying_places(sums.pool)}
    other_column = {"ones": carries.get("tens"), "tens": carries.get("ones")}
    n_pairs = settings.pairs or settings.by_preset(80, 300)
    swaps, gaps = swap_each(sums, carries, other_column, n_pairs=n_pairs, n_das_layers=settings.by_preset(2, 3))
    return swap_result(sums, swaps, gaps)


@claim(CAUSAL, "The model uses the carry.", rule=USED_RULE)
def carry_is_used(result: interp.Result) -> Verdict:
    return each_is_used(result.table)


@claim(
    CAUSAL,
    "It uses the direction that the probe reads.",
    rule="At some layer, a swap along the probe's weights moves most answers.",
)
def probe_direction_is_used(result: interp.Result) -> Verdict:
    return every_peak_reaches(0.5, result.table.query("direction == 'probe'"), by="place", column="counterfactual")


@claim(
    CAUSAL,
    "It uses the carry as soon as that can be read.",
    rule="At the first layer where the probe is halfway from the majority rate to 1, "
    "a swap along the mean difference moves most answers.",
    of_shape=True,
)
def carry_is_used_once_readable(result: interp.Result) -> Verdict:
    swaps, verdicts = result.table[result.table.direction == "mean-diff"], []
    for place, rows in result.tables["readable-versus-used"].groupby("place", sort=False):
        first = rows.layer[rows.rate >= (1 + rows.majority) / 2].min()  # only the probe's rows have a majority
        for row in swaps[(swaps.place == place) & (swaps.layer == first)].itertuples():
            verdicts.append(
                Verdict(above(row.low, row.high, 0.5), f"{place}: {row.counterfactual:.2f} at layer {first}")
            )
    return all_of(verdicts)
