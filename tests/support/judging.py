"""The built-in studies' claims and captions, as the report reaches them. A claim is named by its function."""

from interp.studies import catalogue, records

HOLDS, FAILS, UNSURE = "holds", "does not hold", "cannot tell"
STUDIES = list(catalogue.STUDIES)
CLAIMS_BY_NAME = {claim.name: claim for study in STUDIES for claim in catalogue.built_in(study).claims}


def study_of(claim):
    return next(study for study in STUDIES if CLAIMS_BY_NAME[claim] in catalogue.built_in(study).claims)


def verdict(claim, result):
    """The outcome of one claim on a result of its study, and the numbers behind it."""
    (found,) = [one for one in records.study_of(result).claims if one.name == claim]
    return found.verdict(result)


def outcomes(result):
    """The outcome of every claim of the result's study, by the claim's name."""
    return {claim.name: claim.verdict(result).outcome for claim in records.study_of(result).claims}


def captioned_charts(study):
    """The names of the study's charts that have a caption. The unnamed chart is `main`."""
    return set(catalogue.built_in(study).captions)


def opening_answers(result):
    """The sentences with which the report answers its opening questions from this result alone."""
    return [claim.answer(result).sentence for claim in records.study_of(result).claims if claim.question]
