"""What the report says of one model, and of one study."""

import json
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from interp.report import answers
from interp.report.figures import Link, Shown, figures_of, table_link
from interp.report.training import Step, is_by_step, step_of
from interp.results.result import Result
from interp.studies.catalogue import STUDIES


@dataclass(frozen=True, eq=False)
class StudySection:
    root: Path
    folder: Path
    result: Result
    name: str

    @property
    def summary(self) -> str:
        """Empty unless it is a built-in study, since a result of the user's may bear the name of one."""
        is_study = {"settings", "compared_results"} & set(self.result.meta)
        return STUDIES.get(self.name, "") if is_study else ""

    @property
    def is_by_step(self) -> bool:
        return is_by_step(self.result)

    @cached_property
    def figures(self) -> list[Shown]:
        return figures_of(self.root, self.folder, self.result)

    @property
    def other_tables(self) -> list[Link]:
        """Those that no figure links."""
        drawn = {chart.table for chart in self.result.charts}
        parts = [part for part in self.result.all_tables if part not in drawn]
        return [table_link(self.root, self.folder, self.result, part) for part in parts]

    @property
    def provenance(self) -> str:
        return json.dumps(dict(self.result.meta), ensure_ascii=False, default=str, skipkeys=True)


@dataclass(frozen=True, eq=False)
class ModelSection:
    root: Path
    folder: Path
    name: str
    results: dict[str, Result]
    anchor: str

    @property
    def short_name(self) -> str:
        return self.name.rpartition("/")[2]

    @cached_property
    def studies(self) -> list[StudySection]:
        return [StudySection(self.root, self.folder, result, name) for name, result in self.results.items()]

    @cached_property
    def answers(self) -> dict[str, list[answers.Answer]]:
        return answers.answers(self.results)

    @property
    def ability(self) -> str:
        return answers.ability(self.results)

    @property
    def has_answers(self) -> bool:
        return any(self.answers.values())

    @property
    def opening_studies(self) -> list[StudySection]:
        """Those whose own findings open the report: the user's, or every one if no question is answered."""
        return [study for study in self.studies if not study.summary or not self.has_answers]

    @property
    def step(self) -> Step | None:
        return next(filter(None, map(step_of, self.results.values())), None)

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(text for one in self.results.values() for text in one.meta.get("warnings", ())))

    @property
    def not_run(self) -> list[str]:
        return [name for name in STUDIES if name not in self.results or "settings" not in self.results[name].meta]

    @property
    def command_for_the_rest(self) -> str:
        """With the model and the settings of a study that was run, so that the new results are like the old."""
        commands = [result.meta["command"] for result in self.results.values() if "command" in result.meta]
        flags = shlex.split(commands[0])[3:] if commands else ["--model", self.name]
        return shlex.join(["interp", "run", *self.not_run, *flags, "--out", str(self.root)])
