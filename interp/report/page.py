"""`write_report`: one self-contained HTML file from a folder of saved results."""

import base64
import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import jinja2
import pandas as pd

from interp.core.arguments import checked
from interp.core.errors import InputError, StorageError, warn
from interp.core.storage import ForeignFile, PathLike, checksum, keep_if_edited, locked, write_files
from interp.report.comparison import can_compare, compare
from interp.report.figures import Shown, declared_leads, lead_figure
from interp.report.glossary import Glossary
from interp.report.saved import Failure, keep_if_different, read_folder
from interp.report.sections import ModelSection, StudySection
from interp.report.training import across_training, step_of
from interp.results.result import Result
from interp.results.tables import to_csv
from interp.studies.catalogue import MAIN, MINUTES, STUDIES, built_in
from interp.studies.claims import ALGORITHM, ERRS, FAILS, HOLDS, KNOWS, UNSURE, USES, Claim, Verdict
from interp.studies.records import study_of
from interp.studies.settings import recorded_settings, requested_settings

_MARKS = {"report.html": b"<title>Numbers and addition", "verdicts.csv": b"model,study,claim,verdict"}
"""What is near the start of each of the report's files, whichever release wrote it."""


@checked
def write_report(folder: PathLike) -> Path:
    """Write `report.html` and `verdicts.csv`, and for several models the figures that compare them.

    Args:
        folder: Where the results were saved. The report goes there too. An earlier one that you have edited is first
            copied to `report (edited).html`. If a file of your own has one of these names, the report is refused.
    """
    root = Path(folder).expanduser()
    if root.is_dir():
        with locked(root):  # so that of two runs that end together, the later one reports both
            saved, failures = read_folder(root)
            if saved or failures:
                _write(root, _by_model(root, saved), failures)
                return root / "report.html"
    raise InputError(f"{root} holds no results. Make some with `interp run --out {root}`.")


def check_room_for_report(root: Path) -> None:
    """Refuse a folder in which the report would replace a file that interp did not write."""
    for name in _report_files(root):
        path = root / name
        if path.is_file() and not _checksum_file(path).exists() and _MARKS[name] not in path.read_bytes()[:1000]:
            raise ForeignFile.at(path)


def _report_files(root: Path) -> list[str]:
    """A result that the user has named `verdicts` keeps its table's name."""
    with suppress(StorageError):
        Result.load(root / "verdicts.json")
        return ["report.html"]
    return list(_MARKS)


def _checksum_file(path: Path) -> Path:
    return path.with_name(f".{path.stem}.checksum")


def _write(root: Path, models: list[ModelSection], failures: list[Failure]) -> None:
    check_room_for_report(root)
    page, table = _page(root, models, failures), to_csv(_verdicts(models))[0]
    contents = {"report.html": page.encode(errors="replace"), "verdicts.csv": table}
    written: dict[str, bytes] = {}
    for name in _report_files(root):
        record = _checksum_file(root / name)
        as_written = record.read_text(errors="replace") if record.is_file() else None
        keep_if_edited(root / name, as_written, checksum(contents[name]))
        written |= {name: contents[name], record.name: checksum(contents[name]).encode()}
    write_files(root, written)
    if "verdicts.csv" not in written:
        warn(f"{root / 'verdicts.csv'} is the table of a result of yours, so the verdicts are in the report alone.")


def _by_model(root: Path, saved: list[tuple[Path, Result]]) -> list[ModelSection]:
    """In the order of their folders, but checkpoints in that of training."""
    order = {name: i for i, name in enumerate(STUDIES)}
    by_folder: dict[tuple[Path, str], dict[str, Result]] = defaultdict(dict)
    for place, result in sorted(saved, key=lambda found: (found[0], order.get(found[1].name, len(order)))):
        by_folder[place, str(result.meta.get("model", place.name))][result.name] = result
    models = [ModelSection(root, place, name, results, "") for (place, name), results in by_folder.items()]
    models.sort(key=lambda model: model.step or ())
    return [replace(model, anchor=f"model-{number}") for number, model in enumerate(models, start=1)]


def _claims(models: list[ModelSection]) -> list[tuple[str, Claim]]:
    """Every built-in claim and then the user's own, each with the name of its study."""
    claims: dict[tuple[str, object], Claim]
    claims = {(name, claim.wording): claim for name in STUDIES for claim in built_in(name).claims}
    claims |= {key: one.claim for model in models for key, one in model.judged.items() if key not in claims}
    return [(study, claim) for (study, _), claim in claims.items()]


def _verdicts(models: list[ModelSection]) -> pd.DataFrame:
    rows = []
    for model, (study, claim) in itertools.product(models, _claims(models)):
        key = study, claim.wording
        absent = Verdict("does not apply", model.inapplicable[key]) if key in model.inapplicable else Verdict("not run")
        rows.append((model.name, study, claim.text, *(model.judged[key].verdict if key in model.judged else absent)))
    table = pd.DataFrame(rows, columns=["model", "study", "claim", "verdict", "numbers"])
    return table.replace({"numbers": {"": None}})  # an empty text would be written as an apostrophe


def _questions(models: list[ModelSection]) -> dict[str, list[tuple[str, Claim]]]:
    """The claims that answer a question, by heading. Under each, the main studies come first."""
    questions: dict[str, list[tuple[str, Claim]]] = {heading: [] for heading in (KNOWS, USES, ALGORITHM, ERRS)}
    for study, claim in sorted(_claims(models), key=lambda found: found[0] not in MAIN):
        if claim.question:
            questions.setdefault(claim.heading, []).append((study, claim))
    return questions


def _contrasts(models: list[ModelSection]) -> list[tuple[str, dict[str, list[ModelSection]]]]:
    """The opening's questions that get a yes for one model and a no for another, with the models for each outcome."""
    found = []
    for study, claim in itertools.chain(*_questions(models).values()):
        judged = [(model, model.judged[key]) for model in models if (key := (study, claim.wording)) in model.judged]
        by_outcome = {
            outcome: [model for model, one in judged if one.verdict.outcome == outcome]
            for outcome in (HOLDS, FAILS, UNSURE)
        }
        if by_outcome[HOLDS] and by_outcome[FAILS]:
            found.append((claim.question, by_outcome))
    return found


def _lead(models: list[ModelSection], comparisons: list[StudySection]) -> Shown | None:
    """The figure beside the opening: one across training, or one that is declared for most models, or the first."""
    if by_step := [one for one in comparisons if one.is_by_step]:
        return min(by_step, key=lambda one: (one.is_built_in, "lead" not in one.study.summaries)).figures[0]
    leads = {
        name: declared_leads({model.name: model.results[name] for model in models if name in model.results})
        for name in dict.fromkeys(name for model in models for name in model.results)
    }
    if any(leads.values()):
        name = max(leads, key=lambda name: len(leads[name]))
        return lead_figure(name, leads[name], name_models=len(models) > 1)
    return next((one.figures[0] for model in models for one in (*comparisons, *model.studies) if one.figures), None)


def _page(root: Path, models: list[ModelSection], failures: list[Failure]) -> str:
    # Of each training run, the last checkpoint is shown like any model, and the others are folded away.
    last = {model.step.run: model for model in models if model.step}
    shown = [model for model in models if not model.step or model in last.values()]
    results = [result for model in models for result in model.results.values()]
    comparisons = _comparisons(root, results)
    examples = [
        (model.name, study.result.meta["worked_example"])
        for model in shown
        for study in model.studies
        if study.is_built_in and "worked_example" in study.result.meta
    ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("interp.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    script = files("interp.report").joinpath("templates/lookup.js").read_text(encoding="utf-8")
    environment.globals |= {
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "titles": STUDIES,
        "minutes": MINUTES,
        "glossary": Glossary(one.study for model in models for one in model.studies),
        "questions": _questions(shown),
        "words": {HOLDS: "Yes", FAILS: "No", UNSURE: "Can't tell"},
    }
    return environment.get_template("page.html").render(
        models=shown,
        folded=[replace(model, is_folded=True) for model in models if model not in shown],
        lead=_lead(shown, comparisons),
        examples=sorted(examples, key=lambda named: not named[1]["works"])[:1],  # one that works teaches more
        claims=[(study, one) for study, one in _claims(shown) if any((study, one.wording) in m.judged for m in shown)],
        comparisons=comparisons,
        contrasts=_contrasts(shown),
        is_training=any(one.is_by_step for one in comparisons),
        failures=failures,
        differences=_differences(results),
    )


def _differences(results: Iterable[Result]) -> list[str]:
    """The settings, the code, and for one model the weights, on which the results disagree."""
    seen: dict[str, set[str]] = defaultdict(set)
    for result in results:
        for name, value in recorded_settings(result.meta).items():
            if name != "template" or result.meta["settings"].get("template"):  # a study with no problems has none
                seen[name].add(json.dumps(value, default=str))
        if "identity" in result.meta:
            seen["the version of interp's code"].add(str(result.meta.get("code_hash")))
        for name in {"dtype", "identity"} & set(result.meta):
            seen[f"{name.replace('identity', 'weights')} of {result.meta.get('model')}"].add(result.meta[name])
    return [name for name, values in seen.items() if len(values) > 1]


def _comparisons(root: Path, results: list[Result]) -> list[StudySection]:
    """Only results made with the same settings share a figure: the most that do. Checkpoints have their own."""
    alike = defaultdict(list)
    for result in results:
        if (is_checkpoint := bool(step_of(result))) or can_compare(result):
            settings = json.dumps(requested_settings(result.meta), sort_keys=True, default=str)
            measure = "" if is_checkpoint else result.charts[0].y  # a study may suit its method to the model
            alike[result.name, settings, is_checkpoint, measure].append(result)
    found: dict[str, StudySection] = {}
    for (name, _, are_checkpoints, _), group in sorted(alike.items(), key=lambda item: (not item[0][2], -len(item[1]))):
        if not len({result.meta["model"] for result in group}) == len(group) > 1:
            continue
        beside_checkpoints = not are_checkpoints and name in found and found[name].is_by_step
        key = f"{name}-models" if beside_checkpoints else name
        if key in found or (are_checkpoints and across_training(group) is None):
            continue
        compared = compare(group, published=True)
        compared = replace(compared, name=f"{key}-compared", meta={**compared.meta, "made_for_report": True})
        _save_comparison(root, compared)
        study = replace(study_of(group[0]), captions={})  # they describe one model's figures
        found[key] = StudySection(root, root, replace(compared, charts=compared.charts[:1]), key, study)
    order = {name: i for i, name in enumerate(STUDIES)}
    return sorted(found.values(), key=lambda study: order.get(study.name, len(order)))


def _save_comparison(root: Path, compared: Result) -> None:
    """It replaces the report's own earlier comparison. One that the user saved under that name is set aside first."""
    path = root / f"{compared.name}.json"
    if path.is_file() and b'"made_for_report"' not in (record := path.read_bytes()):
        if b'"compared_results"' not in record:
            raise StorageError(
                f"the report needs the name {path.name}, which a file of yours in {root} has. Rename it."
            )
        if place := keep_if_different(root, compared):
            warn(f"the earlier {compared.name} had other numbers, and is kept in {place}.")
    compared.save(root)
