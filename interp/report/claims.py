"""The claims of every built-in study, in the catalogue's order."""

from interp.studies.catalogue import STUDIES, module_of
from interp.studies.claims import Claim

CLAIMS = [value for study in STUDIES for value in vars(module_of(study)).values() if isinstance(value, Claim)]
