"""Finding what a study says about a saved result, for the report.

A built-in study is asked each time, so its verdicts follow today's rules. A user's file may be gone by then, so all
that it says is worked out when it runs, and kept in the result's `meta`.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from interp.core.errors import first_line, warn
from interp.results.figures.charts import Chart
from interp.results.figures.drawing import draw
from interp.results.result import Result
from interp.studies.catalogue import STUDIES, built_in
from interp.studies.claims import UNSURE, Claim, Verdict
from interp.studies.study import Study

KEY, VERSION = "about_study", 1


def study_of(result: Result) -> Study:
    """The study that made a result. One that no study made gets a study that says nothing."""
    if KEY in result.meta:
        return _restored(result.meta[KEY])
    if result.name not in STUDIES or "settings" not in result.meta:  # a library result may bear a study's name
        return Study()
    study = built_in(result.name)
    return study if "intervals" in result.meta else _outdated(study, result.name)


def _outdated(study: Study, name: str) -> Study:
    """Release 0.1.0 saved narrower intervals and fewer controls, so its results are shown but not judged."""
    reason = f"this result was saved by an earlier release, whose intervals were too narrow: run {name} again"
    judge, sentence = _always(Verdict(UNSURE, reason)), _always(f"{reason.capitalize()}.")
    claims = [replace(claim, judge=judge, sentence=sentence, by_layer=False) for claim in study.claims]
    summaries = {kind: summary for kind, summary in study.summaries.items() if kind != "lead"}
    return replace(study, claims=claims, summaries=summaries)


def _always(value: Any) -> Callable[[Result], Any]:
    return lambda _: value


def record(study: Study, result: Result) -> dict[str, Any]:
    """All that a user's study says about its result, as values for `meta`."""

    claims = []
    for claim in study.claims:
        words = {name: getattr(claim, name) for name in ("name", "text", "rule", "topic", "heading", "question")}
        try:
            verdict, answer = claim.verdict(result), claim.answer(result)
        except Exception as error:  # a mistake in a rule must not cost the result, which may have taken hours
            verdict, answer = Verdict(UNSURE, _failure(f"the claim {claim.name}", result, error)), ""
        claims.append({"words": words, "verdict": list(map(str, verdict)), "answer": answer})

    summaries = {}
    for kind, summary in study.summaries.items() if len(result.table) else ():
        try:
            rows, chart = summary(result)
            draw(chart, rows)  # a chart that does not fit its table would otherwise stop the report
            summaries[kind] = {"rows": rows.to_dict("list"), "chart": chart.to_dict()}
        except Exception as error:
            _failure(f"the {kind}", result, error)

    names = [chart.name or "main" for chart in result.charts]
    if unused := [name for name in study.captions if name not in (*names, "lead")]:
        warn(f"the caption {unused[0]!r} is for no chart of the study {result.name}, which has: {', '.join(names)}.")
    words = {"title": study.title, "captions": study.captions, "terms": study.terms}
    return {"version": VERSION, "words": words, "claims": claims, "summaries": summaries}


def _failure(what: str, result: Result, error: Exception) -> str:
    warn(message := f"{what} of the study {result.name} failed: {type(error).__name__}: {first_line(error)}")
    return message


def _restored(saved: Mapping[str, Any]) -> Study:
    """The study that `record` describes."""
    study = Study(**saved["words"])
    for one in saved["claims"]:
        judge, sentence = _always(Verdict(*one["verdict"])), _always(one["answer"])
        study.claims.append(Claim(**one["words"], judge=judge, sentence=sentence))
    for kind, one in saved["summaries"].items():
        study.summaries[kind] = _always((pd.DataFrame(one["rows"]), Chart.from_dict(one["chart"])))
    return study
