"""The one way in which tests reach the studies' claims and captions. A claim is named by its function."""

from interp.report.answers import answers
from interp.report.claims import CLAIMS
from interp.report.figures import CAPTIONS
from interp.studies import catalogue

HOLDS, FAILS, UNSURE = "holds", "does not hold", "cannot tell"
STUDIES = list(catalogue.STUDIES)
CLAIMS_BY_NAME = {claim.judge.__name__: claim for claim in CLAIMS}


def study_of(claim):
    return CLAIMS_BY_NAME[claim].study


def verdict(claim, result):
    """The outcome of one claim on a result of its study, and the numbers behind it."""
    return CLAIMS_BY_NAME[claim].verdict({result.name: result})


def outcomes(result):
    """The outcome of every claim of the result's study, by the claim's name."""
    return {claim: verdict(claim, result).outcome for claim in CLAIMS_BY_NAME if study_of(claim) == result.name}


def captioned_charts(study):
    """The names of the study's charts that have a caption. The unnamed chart is `main`."""
    return set(CAPTIONS[study])


def opening_answers(result):
    """The sentences with which the report answers its opening questions from this result alone."""
    return [answer.sentence for under_heading in answers({result.name: result}).values() for answer in under_heading]
