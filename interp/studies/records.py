"""Finding what a study says about a saved result, for the report.

A built-in study is asked each time, so its verdicts follow today's rules. A user's file may be gone by then, so all
that it says is worked out when it runs, and kept in the result's `meta`.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from interp.core.errors import InputError, warn
from interp.core.storage import checksum
from interp.results.figures.charts import Chart, Curves
from interp.results.figures.drawing import draw
from interp.results.result import Result
from interp.results.tables import to_csv
from interp.studies.catalogue import STUDIES, built_in
from interp.studies.claims import UNSURE, Answer, Claim, Verdict
from interp.studies.finding import users_error
from interp.studies.study import Study

KEY, VERSION = "about_study", 1
METHODS_VERSION = 3
"""Raise this when the built-in rules can no longer judge saved results: if they need new tables, or wider intervals."""


def study_of(result: Result) -> Study:
    """The study that made a result. One that no study made gets a study that says nothing."""
    saved = result.meta.get(KEY)
    if saved and saved["checksum"] == _checksum(result):  # other tables may have been given this result's meta
        return _restored(saved)
    if result.name not in STUDIES or "settings" not in result.meta:  # a library result may bear a study's name
        return Study()
    study = built_in(result.name)
    return study if result.meta.get("methods") == METHODS_VERSION else _outdated(study, result.name)


def _outdated(study: Study, name: str) -> Study:
    """A result of other methods is shown, but not judged."""
    reason = f"this result was saved by another release, whose intervals and controls differ: run {name} again"
    judge, sentence = _always(Verdict(UNSURE, reason)), _always(f"{reason.capitalize()}.")
    claims = [replace(claim, judge=judge, sentence=sentence, by_layer=False, unless=None) for claim in study.claims]
    summaries = {kind: summary for kind, summary in study.summaries.items() if kind != "lead"}
    return replace(study, claims=claims, summaries=summaries)


def _always(value: Any) -> Callable[[Result], Any]:
    return lambda _: value


def with_record(study: Study, result: Result) -> Result:
    """Add to a result's `meta` all that a user's study says about it.

    A mistake in a rule must not cost the result, which may have taken hours. It becomes a warning in the report.
    """
    notes: list[str] = []

    def attempt(what: str, work: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return work(*arguments)
        except Exception as error:
            notes.append(f"in the study {result.name}, {what} failed: {users_error(error)}")
            return None

    claims = []
    for claim in study.claims:
        words = {
            name: getattr(claim, name) for name in ("name", "text", "rule", "topic", "heading", "question", "yes", "no")
        }
        verdict = attempt(f"the claim {claim.name}", claim.verdict, result) or Verdict(UNSURE, notes[-1])
        answer = attempt(f"the answer to {claim.name}", claim.answer, result) or Answer("")
        unless = attempt(f"the claim {claim.name}", claim.why_inapplicable, result) or ""
        said = {"answer": answer.sentence, "evidence": list(answer.rows), "unless": unless}
        claims.append({"words": words, "verdict": list(map(str, verdict)), **said})
    summaries = {}
    for kind in study.summaries if len(result.table) else ():
        if saved := attempt(f"the {kind}", _summary_record, study, kind, result):
            summaries[kind] = saved

    names = [chart.name or "main" for chart in result.charts]
    if unused := [name for name in study.captions if name not in (*names, "lead")]:
        notes.append(f"the caption {unused[0]!r} is for no chart of {result.name}, which has: {', '.join(names)}.")
    for note in notes:
        warn(note)
    words = {"title": study.title, "captions": study.captions, "terms": study.terms}
    record = {"version": VERSION, "checksum": _checksum(result), "words": words}
    record |= {"claims": claims, "summaries": summaries}
    return replace(result, meta={**result.meta, "warnings": [*result.meta["warnings"], *notes], KEY: record})


def _summary_record(study: Study, kind: str, result: Result) -> dict[str, Any] | None:
    if (summary := study.summaries[kind](result)) is None and kind == "lead":
        return None
    rows, chart = summary
    if not isinstance(chart, Curves):
        raise InputError(f"it must return a table and a charts.Curves, not a {type(chart).__name__}.")
    # Draw it now, since a chart that does not fit its table would stop the report. A headline's x is the step.
    draw(chart, rows.assign(**{chart.x: 0}) if kind == "headline" else rows)
    return {"rows": rows.to_dict("list"), "chart": chart.to_dict()}


def _checksum(result: Result) -> str:
    """A checksum of the result's tables, without the model's name, which a run may replace with a label."""
    tables = (table.drop(columns="model", errors="ignore") for _, table in sorted(result.all_tables.items()))
    return checksum(b"".join(to_csv(table)[0] for table in tables))


def _restored(saved: Mapping[str, Any]) -> Study:
    """The study that `with_record` saved."""
    study = Study(**saved["words"])
    for one in saved["claims"]:
        judge, sentence = (
            _always(Verdict(*one["verdict"])),
            _always(Answer(one["answer"], tuple(one.get("evidence", ())))),
        )
        study.claims.append(Claim(**one["words"], judge=judge, sentence=sentence, unless=_always(one.get("unless"))))
    for kind, one in saved["summaries"].items():
        study.summaries[kind] = _always((pd.DataFrame(one["rows"]), Chart.from_dict(one["chart"])))
    return study
