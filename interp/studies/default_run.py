"""The studies that a run takes when it is given none."""

import warnings

import interp
from interp.studies.catalogue import BY_DIGIT, BY_TOKEN
from interp.studies.common.addition import answer_positions, is_one_token, pool
from interp.studies.settings import Settings


def studies_for(model: interp.Model, settings: Settings) -> tuple[str, ...]:
    """Those that answer the report's four questions, for the way in which this model writes an answer."""
    try:
        with warnings.catch_warnings(action="ignore", category=interp.InterpWarning):  # each study gives its own
            return BY_TOKEN if is_one_token(answer_positions(model, settings, pool(settings))) else BY_DIGIT
    except (interp.InputError, interp.ModelError):  # each study says what is wrong
        return BY_DIGIT
