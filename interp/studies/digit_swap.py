"""Does the model use digits? Swap an operand's digit at its token, and each digit of the result at its slot."""

import interp
from interp.studies.addition import places
from interp.studies.causal import Data, unless_too_few
from interp.studies.swapping import COLUMNS, swap_study


@unless_too_few(*COLUMNS)
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    data = Data.of(model, settings)
    columns = places(data.pool)
    features = [interp.Feature.operand_digit("b", columns[:2][-1]), *map(interp.Feature.answer_digit, columns[::-1])]
    n = settings.pairs or settings.by_preset(40, 200)
    return swap_study(data, {feature.at: feature for feature in features}, n, settings.by_preset(1, 3))
