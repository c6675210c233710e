"""Does the model use digits? Swap an operand's digit at its token, and each digit of the result at its slot."""

from functools import partial

import interp
from interp.studies.addition import places
from interp.studies.causal import Data, unless_too_few
from interp.studies.swap_summary import COLUMNS, swap_study


@unless_too_few(*COLUMNS)
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    data = Data.of(model, settings)
    columns = places(data.pool)
    wanted = [(partial(interp.Feature.operand_digit, "b"), columns[:2][-1])]
    wanted += [(partial(interp.Feature.answer_digit), place) for place in columns[::-1]]
    features = {make(place).at: (make(place), make("ones" if place == "tens" else "tens")) for make, place in wanted}
    return swap_study(data, features, settings.pairs or settings.by_preset(40, 200), settings.by_preset(1, 3))
