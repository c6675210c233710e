"""`run_study`: run one study, and record in its result how it was made."""

import copy
import warnings
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

import interp
from interp.core.arguments import checked
from interp.core.errors import InputError, InterpWarning, as_list
from interp.core.names import DEFAULT_TEMPLATE
from interp.core.notes import collected_warnings
from interp.core.progress import study_task
from interp.models.fingerprints import unchanging
from interp.results.result import Result
from interp.results.tables import keys_in_columns
from interp.studies import records, sharing
from interp.studies.catalogue import STUDIES, StudyLike, built_in, takes_operation
from interp.studies.finding import NamedStudy, find
from interp.studies.mechanism.scores import BEST_BIT
from interp.studies.settings import Settings
from interp.studies.study import Study
from interp.tasks.arithmetic.accounts import ACCOUNTS, Account
from interp.tasks.arithmetic.templates import templates_used


@checked
def run_study(study: StudyLike | NamedStudy, model: Any, settings: Settings | None = None) -> Result:
    """Run one study, and record in its result the settings and any warnings. Nothing is saved.

    The settings are used as they are. Unlike `run`, this never looks for a better template: `best_template` does.

    Args:
        study: A name from `interp list`, a `FILE.py` or `FILE.py:function`, or a function of (model, settings).
        model: The model.
        settings: The default is `Settings()`.
    """
    settings = settings or Settings()
    found = study if isinstance(study, NamedStudy) else find(study)
    work = sharing.for_next_study(model, settings)
    if found.name in STUDIES and found.name in work.results:  # two of the user's functions may share a name
        return copy.deepcopy(work.results[found.name])
    with collected_warnings() as caught, study_task(found.name), templates_used() as used, found.imports():
        result = _built_in_result(found, work) if found.is_built_in else found.function(model, settings)
    raised = {str(warning): warning for warning in caught}
    for warning in raised.values():
        warnings.warn(warning, stacklevel=2)
    if not isinstance(result, Result):
        raise InputError(f"the study {found.name!r} must return an interp.Result, not {type(result).__name__}.")
    notes = [text for text, warning in raised.items() if isinstance(warning, InterpWarning)]
    # A template that the user chose is recorded in any case, since a study may read it in a way of its own.
    no_sums = {"template": None} if settings.template == DEFAULT_TEMPLATE and DEFAULT_TEMPLATE not in used else {}
    meta: dict[str, Any] = interp.provenance(model, **settings.format) | {"seeds": [settings.seed], **result.meta}
    if meta["template"] in (None, settings.template):
        meta["template"] = settings.template if settings.template in used else None
    meta |= {"settings": settings.record() | no_sums, "warnings": notes, "methods": records.METHODS_VERSION}
    findings, layers = list(result.findings), list(settings.layers or ())
    if layers and len(layers) <= meta["n_layers"] and "layer" in result.table and len(result.table):
        findings.append(f"Only layers {', '.join(map(str, layers))} were run, and the findings are about those alone.")
    meta.pop(records.KEY, None)  # it would be that of another study, which this one builds on
    result = replace(result, name=found.name, meta=meta, findings=findings)
    if found.is_built_in or not isinstance(found.function, Study):
        return result
    with found.imports():
        return records.with_record(found.function, result)


def _built_in_result(study: NamedStudy, work: sharing.SharedWork) -> Any:
    if not takes_operation(study.argument, work.settings.op):
        reason = f"This study has no meaning for the operation {work.settings.op}."
        return Result(
            "skipped",
            pd.DataFrame(columns=["layer"]),
            {"skipped": reason, "inapplicable": True},
            findings=[f"Not run. {reason}"],
        )
    with keys_in_columns(), work.in_use(), unchanging(work.model):
        return study.function(work.model, work.settings)


@checked
def compare_accounts(model: Any, accounts: Iterable[Account], settings: Settings | None = None) -> Result:
    """Ask what the carry's direction holds, with hypotheses of your own beside those in `ACCOUNTS`. Nothing is saved.

    This is the test that `mechanism` makes where each digit is a token. Here it is made for any tokenizer.

    Args:
        model: The model.
        accounts: Your own hypotheses.
        settings: The default is `Settings()`.
    """
    own = as_list("accounts", accounts, Account)
    names = [account.name for account in (*ACCOUNTS, *own)] + [BEST_BIT]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"the name {repeated[0]!r} is taken. Give your hypothesis another.")
    with_own = partial(built_in("mechanism"), own_accounts=own)
    return replace(run_study(NamedStudy("accounts", with_own, "mechanism"), model, settings), name="mechanism")
