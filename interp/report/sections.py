"""What the report says of one model, and of one study."""

import json
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from interp.measures.templates import described
from interp.report.figures import Download, LeftOut, Shown, evidence_figure, figures_of, table_file
from interp.report.lookup import Lookup, lookup
from interp.report.training import Step, is_by_step, step_of
from interp.results.result import Result
from interp.studies.catalogue import STUDIES, takes_operation
from interp.studies.claims import FAILS, HOLDS, UNSURE, Answer, Claim, Verdict
from interp.studies.records import KEY, study_of
from interp.studies.settings import CHOICE, recorded_settings
from interp.studies.study import Study

_TASK = ("op", "template", "chat", "bos", "problems")
"""The settings that say what the model is asked."""
_NOT_PROVENANCE, _LONGEST_VALUE = (KEY, "worked_example", "published_rows"), 500


class Judged(NamedTuple):
    """A claim, and what one model's result makes of it."""

    study: str
    claim: Claim
    verdict: Verdict
    answer: Answer

    @property
    def found(self) -> str:
        """What was found, in a plain sentence, if the claim has one for this verdict."""
        return {HOLDS: self.claim.yes, FAILS: self.claim.no, UNSURE: ""}[self.verdict.outcome]

    @property
    def figure(self) -> Shown | None:
        return evidence_figure(f"{self.study}.{self.claim.name}", self.claim.question, self.answer)


@dataclass(frozen=True, eq=False)
class StudySection:
    root: Path
    folder: Path
    result: Result
    name: str
    study: Study
    is_folded: bool = False
    """Whether it is of an earlier checkpoint. There may be many, so nothing is drawn anew for those."""

    @property
    def is_built_in(self) -> bool:
        """A result of the user's may bear the name of a built-in study, but no study made it."""
        return self.name in STUDIES and bool(self.study.title)

    @cached_property
    def judged(self) -> list[Judged]:
        claims = [claim for claim in self.study.claims if not claim.why_inapplicable(self.result)]
        return [Judged(self.name, one, one.verdict(self.result), one.answer(self.result)) for one in claims]

    @property
    def is_by_step(self) -> bool:
        return is_by_step(self.result)

    @cached_property
    def figures(self) -> list[Shown]:
        return figures_of(self.root, self.folder, self.result, self.study.captions, restack=not self.is_folded)

    @property
    def other_tables(self) -> list[Download | LeftOut]:
        """The tables that no figure draws."""
        drawn = {chart.table for chart in self.result.charts}
        parts = [part for part in self.result.all_tables if part not in drawn]
        return [table_file(self.root, self.folder, self.result, part) for part in parts]

    @property
    def provenance(self) -> list[tuple[str, str]]:
        return list(
            _flattened({name: value for name, value in self.result.meta.items() if name not in _NOT_PROVENANCE})
        )


@dataclass(frozen=True, eq=False)
class ModelSection:
    root: Path
    folder: Path
    name: str
    results: dict[str, Result]
    anchor: str
    is_folded: bool = False

    @property
    def short_name(self) -> str:
        return self.name.rpartition("/")[2]

    @cached_property
    def studies(self) -> list[StudySection]:
        return [
            StudySection(self.root, self.folder, one, name, study_of(one), self.is_folded)
            for name, one in self.results.items()
        ]

    @cached_property
    def judged(self) -> dict[tuple[str, object], Judged]:
        """Keyed by the study's name and the claim's wording."""
        return {(one.study, one.claim.wording): one for study in self.studies for one in study.judged}

    @cached_property
    def inapplicable(self) -> dict[tuple[str, object], str]:
        """The reason for each claim that has no meaning for this model, keyed like `judged`."""
        claims = [(study, claim) for study in self.studies for claim in study.study.claims]
        reasons = {(study.name, claim.wording): claim.why_inapplicable(study.result) for study, claim in claims}
        return {key: reason for key, reason in reasons.items() if reason}

    @property
    def answers(self) -> list[Judged]:
        """The claims that answer a question in the report's opening."""
        return [one for one in self.judged.values() if one.claim.question]

    def answers_to(self, asked: list[tuple[str, Claim]]) -> list[Judged]:
        """This model's answers to some questions. What it has comes first, and then what it lacks.

        A study that measured nothing has the same answer to all its questions, which is given once.
        """
        found: dict[object, Judged] = {}
        for study, claim in asked:
            if (key := (study, claim.wording)) in self.judged:
                found.setdefault(study if self.results[study].table.empty else key, self.judged[key])
        return sorted(found.values(), key=lambda one: (HOLDS, FAILS, UNSURE).index(one.verdict.outcome))

    def anchor_of(self, answer: Judged) -> str:
        return f"{self.anchor}-answer-{1 + [one.claim for one in self.answers].index(answer.claim)}"

    @cached_property
    def lookup(self) -> Lookup:
        return lookup(self.results.values())

    @property
    def has_built_in_answers(self) -> bool:
        return any(one.study in STUDIES for one in self.answers)

    @property
    def opening_studies(self) -> list[StudySection]:
        """The studies whose findings open the report: the user's, or all if no built-in question is answered."""
        return [study for study in self.studies if not (study.is_built_in and self.has_built_in_answers)]

    @property
    def ability(self) -> str:
        """The prompt that most studies use, and how well the model does with it. Studies with another are named."""
        by_task = defaultdict(list)
        for result in self.results.values():
            if (settings := recorded_settings(result.meta)) and result.meta.get("template"):
                by_task[repr([settings.get(name) for name in _TASK])].append(result)
        sentences = []
        for i, results in enumerate(sorted(by_task.values(), key=len, reverse=True)):
            notes = [str(one.meta[key]) for key in ("caveat", "ability_note") for one in results if key in one.meta]
            if notes or any(CHOICE in result.meta for result in results):
                note, names = " ".join([*notes[:1], _about_the_prompt(results)]), ", ".join(one.name for one in results)
                sentences.append(f"(With the other prompts of {names}: {note})" if i else note)
        return " ".join(sentences)

    @property
    def step(self) -> Step | None:
        return next(filter(None, map(step_of, self.results.values())), None)

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(text for one in self.results.values() for text in one.meta.get("warnings", ())))

    @property
    def not_run(self) -> list[str]:
        """The built-in studies whose name no result has, less those that have no meaning for the run's operation."""
        op = next((one["op"] for result in self.results.values() if (one := recorded_settings(result.meta))), "+")
        return [name for name in STUDIES if name not in self.results and takes_operation(name, op)]

    @property
    def command_for_the_rest(self) -> str:
        """With the model and the settings of a study that was run, so that the new results are like the old."""
        commands = [result.meta["command"] for result in self.results.values() if "command" in result.meta]
        flags = shlex.split(commands[0])[3:] if commands else ["--model", self.name]
        return shlex.join(["interp", "run", *self.not_run, *flags, "--out", str(self.root)])


def _about_the_prompt(results: list[Result]) -> str:
    """Which prompt these results share and, if the run chose it, why."""
    if chosen := [result.meta[CHOICE]["note"] for result in results if CHOICE in result.meta]:
        return chosen[0]
    settings = recorded_settings(results[0].meta)
    template = settings["template"] if len(settings["template"]) < 60 else f"...{settings['template'][-40:]}"
    return f"The prompt is {described(template, settings.get('chat', False))}."


def _flattened(meta: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """A row for each value, with the names of nested ones joined. A long value is cut, since its file has it whole."""
    for name, value in meta.items():
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{name}: ")
        else:
            text = (
                value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
            )
            yield (
                f"{prefix}{name}",
                text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}\N{HORIZONTAL ELLIPSIS}",
            )
