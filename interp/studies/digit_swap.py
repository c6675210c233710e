"""Does the model use digits? Swap an operand's digit at its token, and each digit of the result at its slot."""

from collections.abc import Callable
from functools import partial

import interp
from interp.studies.common.addition import places
from interp.studies.common.causal import Data, unless_too_few
from interp.studies.common.swap_summary import COLUMNS, swap_study


@unless_too_few(*COLUMNS)
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    data = Data.of(model, settings)
    columns = places(data.pool)

    def with_other(make: Callable[[str], interp.Feature], place: str) -> tuple[interp.Feature, interp.Feature]:
        return make(place), make("ones" if place == "tens" else "tens")

    wanted = [with_other(partial(interp.Feature.operand_digit, "b"), columns[:2][-1])]
    wanted += [with_other(interp.Feature.answer_digit, place) for place in columns[::-1]]
    features = {feature.at: (feature, other) for feature, other in wanted}
    return swap_study(data, features, settings.pairs or settings.by_preset(40, 200), settings.by_preset(1, 3))
