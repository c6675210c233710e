"""Does the model use the carry? Swap it between problems, at the slot of the digit that receives it."""

import interp
from interp.studies.common.addition import places
from interp.studies.common.causal import Data, unless_too_few
from interp.studies.common.swap_summary import COLUMNS, swap_study


@unless_too_few(*COLUMNS)
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    data = Data.of(model, settings)
    carries = {place: interp.Feature.carry(place) for place in places(data.pool)[:-1][:2]}
    features = {place: (carry, carries.get("tens" if place == "ones" else "ones")) for place, carry in carries.items()}
    return swap_study(data, features, settings.pairs or settings.by_preset(80, 300), settings.by_preset(2, 3))
