"""Every public argument takes NumPy's and torch's values, and a mistaken one never gives a raw exception."""

import inspect
import warnings
from contextlib import chdir, nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import public
import pytest
import torch
from dictionaries import TopK
from unchecked import unchecked

import interp
from interp import Feature, InputError, InterpError, InterpWarning, Problem, Prompt, charts, patching

PROBLEM, CARRY = Problem(123, 456), Feature.carry("ones")
PROBLEMS = interp.sample_problems(24, answer_digits=3)
PAIRS = interp.feature_pairs(PROBLEMS[:12], CARRY, 1) + interp.feature_pairs(PROBLEMS[12:], CARRY, 1)  # no shared sum
X = torch.randn(1, 24, 32, generator=torch.Generator().manual_seed(0))
LABELS, CURVE = [0, 1] * 12, [0.1, 0.9, 0.5, 0.2]
TABLE = pd.DataFrame({"layer": [1, 2], "value": [0.5, 0.7]})
MISTAKES = [None, "nonsense", -1, 2.5, [], ["a", None], {"a": 1}, len, PROBLEM, np.ones((2, 2)), TABLE]

# They only hold what a function of ours found, or they start a process.
NOT_CALLED = {"Activations", "Probe", "patching.Usable", "patching.Edit", "charts.Chart", "cli.main", "progress_bars"}
NOT_CALLED |= {"Cache.get", "Cache.writing", "Cache.entries", "Cache.clear", "Result.file_name", "patching.Direction"}
NOT_CALLED |= {"across_models", "Regression", "NumberCode", "charts.Chart.to_dict", "charts.Chart.from_dict"}
NOT_CALLED |= {"patching.Erasure"}
# Decorators, which test_own_study.py calls.
NOT_CALLED |= {"study", "Study", "Study.claim", "Study.headline", "Study.lead"}


def study(model, settings):
    return interp.Result("own", TABLE)


def ordinary_calls(model, folder):
    """For each public name, the object that it is a method of, if any, and arguments that work."""
    acts = interp.capture(model, PROBLEMS, layers=1)
    probe, direction = interp.train_probe(acts, LABELS), patching.fit_direction(X, LABELS)
    result = interp.Result("own", TABLE, interp.provenance(model), charts=[charts.Curves(y="value")])
    bare = interp.Result("own", TABLE)
    for name, text in {"problems": "1+2", "items": "a\nb", "contexts": "[%d]"}.items():
        Path(name).write_text(text)
    run, pairs = {"model": model, "prompts": [PROBLEM]}, {"model": model, "pairs": PAIRS, "layers": 1}
    one = {"model": model, "prompt": PROBLEM}
    zero = patching.Ablate(layers=1, kind="zero")
    circuit, of_pair = (
        patching.Circuit([(1, "mlp", None, "last")]),
        {"model": model, "pairs": PAIRS[:1], "min_gap": 0.0},
    )
    search = of_pair | {"test": PAIRS[1:], "sizes": [2], "steps": 1, "draws": 1}
    few = interp.Settings(n=20)
    fit, numbers = {"acts": X, "labels": LABELS}, list(range(24))
    code = interp.fit_code(X, numbers)
    return {
        **dict.fromkeys(["capture", "logits", "solves", "logit_lens"], (None, run)),
        "answers": (None, {"model": model, "problems": [PROBLEM]}),
        **dict.fromkeys(["tokens", "top_tokens"], (None, one)),
        **dict.fromkeys(["sample_problems", "carry_problems", "borrow_problems", "product_problems"], (None, {"n": 8})),
        **dict.fromkeys(["find_decline", "find_late_rise"], (None, {"curve": CURVE})),
        **dict.fromkeys(["train_probe", "patching.fit_direction"], (None, fit)),
        **dict.fromkeys(["Cache", "Settings", "configure"], (None, {})),
        **dict.fromkeys(["Feature.carry", "Feature.borrow", "Feature.answer_digit"], (None, {"place": "ones"})),
        **dict.fromkeys(["Problem.digit", "Problem.column", "Problem.carry"], (PROBLEM, {"place": "ones"})),
        **dict.fromkeys(["patching.Direction.matched", "patching.Direction.random"], (direction, {})),
        **{f"read_{name}": (None, {"path": name}) for name in ("problems", "items", "contexts")},
        **{f"charts.{name}": (None, {"y": "value"}) for name in ("Curves", "Bars")},
        "charts.Diagram": (None, {"value": "value"}),
        "charts.Dots": (None, {"x": "value", "y": "layer"}),
        "charts.Heatmap": (None, {"y": "layer", "x": "value", "value": "value"}),
        "charts.Grid": (None, {"y": "layer", "x": "value", "value": "value"}),
        "ArithmeticRule": (None, {"variable": str, "family": "own"}),
        "arithmetic_rules": (None, {"problems": PROBLEMS}),
        "neuron_sizes": (None, run | {"prompts": PROBLEMS}),
        "capture_neurons": (None, run | {"neurons": [(1, 2)]}),
        "explain": (None, one),
        "with_dictionary": (None, {"model": model, "sae": TopK(32), "layer": 1}),
        "score_dictionary": (None, run | {"prompts": PROBLEMS[:3]}),
        "patching.fit_erasure": (None, {"acts": acts, "label": LABELS}),
        "patching.Erasure.matched": (patching.fit_erasure(acts, LABELS), {}),
        "patching.compare_models": (
            None,
            {"base": model, "tuned": interp.random_twin(model), "prompts": [PROBLEM], "layers": 1},
        ),
        "Result.to_latex": (result, {}),
        "fit_rules": (None, {"values": X[0], "prompts": PROBLEMS, "rules": {"carry": CARRY.value}}),
        "neuron_grid": (None, {"model": model, "neurons": [(1, 2)], "prompt": Problem, "xs": [1, 2], "ys": [3]}),
        "random_twin": (None, {"model": model}),
        "patching.ablate_neurons": (None, run | {"groups": {"own": [(1, 2)]}, "kind": "zero", "draws": 1}),
        "patching.top_neurons": (None, run | {"kind": "zero", "top": 1, "layers": [1]}),
        "charts.Trail": (None, {"y": "value", "hue": "layer", "text": "layer"}),
        "Activations.layer": (acts, {"layer": 1}),
        "Activations.select": (acts, {"prompts": PROBLEMS[:1]}),
        "Feature": (None, {"name": "a", "value": str, "at": "last"}),
        "Feature.operand_digit": (None, {"operand": "a", "place": "ones"}),
        "Feature.applies_to": (CARRY, {"prompt": PROBLEM}),
        "Probe.predict": (probe, {"acts": acts}),
        "Probe.save": (probe, {"path": "probe"}),
        "Probe.load": (None, {"path": probe.save("probe")}),
        "Problem": (None, {"a": 1, "b": 2}),
        "Problem.borrow": (Problem(5, 3, "-"), {"place": "ones"}),
        "Problem.prompt": (PROBLEM, {"answer": 3}),
        "Prompt": (None, {"text": "one two"}),
        "Prompt.from_template": (None, {"template": "{a}", "values": {"a": 1}}),
        "Prompt.from_tokens": (None, {"tokens": [1, 2], "answer": 3}),
        "Prompt.marked": (None, {"pattern": "[%d]", "item": 1}),
        "Prompt.part": (PROBLEM.prompt(), {"name": "a"}),
        "Result": (None, {"name": "own", "table": TABLE}),
        "Result.plot": (result, {}),
        "Result.save": (bare, {"folder": "saved"}),
        "Result.load": (None, {"path": bare.save("saved")}),
        "Settings.sample": (interp.Settings(n=2), {"problems": interp.sample_problems(4)}),
        "Settings.size": (interp.Settings(), {"quick": 1, "paper": 2}),
        "Settings.by_preset": (interp.Settings(), {"quick": 1, "paper": 2}),
        "Settings.record": (interp.Settings(), {}),
        "Settings.flags": (interp.Settings(), {}),
        "capture_each": (None, run | {"positions": [0, 1]}),
        "generate": (None, run | {"max_tokens": 1}),
        "advance_study": (None, {"share": 0.5}),
        "reusing_prefixes": (None, {"model": model}),
        "reusing_runs": (None, {"model": model}),
        "provenance": (None, {"model": model}),
        "character_tokenizer": (None, {"characters": "01"}),
        "load_model": (None, {"name": folder}),
        "compare": (
            None,
            {"results": [result, interp.Result("own", TABLE, {**result.meta, "model": "other"}, charts=result.charts)]},
        ),
        "write_report": (None, {"folder": "saved"}),
        "run": (None, {"studies": [study], "models": [model], "overwrite": True}),
        "run_study": (None, {"study": study, "model": model}),
        "Account": (None, {"name": "own", "value": interp.Problem.column}),
        "compare_accounts": (None, {"model": model, "accounts": [interp.Account("own", max)], "settings": few}),
        "cascade_pairs": (None, {"problems": PROBLEMS, "place": "tens", "n": 2}),
        "digit_pairs": (None, {"problems": PROBLEMS, "place": "ones", "n": 2}),
        "feature_pairs": (None, {"prompts": PROBLEMS, "feature": CARRY, "n": 2}),
        "split_problems": (None, {"problems": PROBLEMS}),
        "split_prompts": (None, {"prompts": PROBLEMS}),
        "structure": (None, {"problem": PROBLEM}),
        "structure_problems": (None, {"each": 2}),
        "sum_problems": (None, {"totals": [10, 11], "each": 2}),
        "sequence": (None, {"spec": [1, 2, 3]}),
        "find_onset": (None, {"curve": CURVE, "low": CURVE, "high": CURVE, "control": [0.0] * 4}),
        "fit_probes": (None, {"acts": acts, "labels": LABELS, "seeds": [0], "controls": False}),
        "fit_regression": (None, {"acts": X, "targets": numbers, "period": 10, "penalty": [1.0, 10.0]}),
        "best_template": (None, {"model": model, "problems": [PROBLEM], "templates": ["{a}+{b}="], "chat": False}),
        "fit_code": (None, {"acts": X, "numbers": numbers, "covariates": X[0, :, :2]}),
        "NumberCode.columns": (code, {"numbers": numbers}),
        **dict.fromkeys(["NumberCode.read", "NumberCode.decode"], (code, {"acts": X})),
        "NumberCode.score": (code, {"acts": X, "numbers": numbers}),
        "NumberCode.write": (code, {"acts": X, "old": numbers, "new": numbers[::-1]}),
        "fit_basis": (None, {"acts": X, "values": numbers, "basis": X[0, :, :2]}),
        "fourier_spectrum": (None, {"acts": X, "values": numbers}),
        "number_bases": (None, {"values": numbers, "periods": [2, 5]}),
        "orderliness": (None, {"vectors": X[0], "labels": list(range(24))}),
        "orderliness_chance": (None, {"n": 5, "trials": 2}),
        "orderliness_null": (None, {"tokens": [[1], [2], [3]], "trials": 2}),
        "project": (None, {"vectors": X[0], "method": "pca"}),
        "intervals.wilson": (None, {"rate": 0.5, "n": 10}),
        "intervals.rate": (None, {"name": "a", "hits": [0, 1]}),
        "intervals.mean": (None, {"name": "a", "values": CURVE}),
        "intervals.ratio": (None, {"name": "a", "parts": CURVE, "wholes": CURVE[::-1]}),
        "intervals.rate_change": (None, {"name": "a", "hits": [0, 1, 1], "before": [1, 0, 0]}),
        "intervals.r_squared": (None, {"name": "a", "errors": CURVE, "baseline": CURVE[::-1]}),
        "intervals.auc": (None, {"name": "a", "scores": [1, 3, 2, 4], "labels": [0, 0, 1, 1]}),
        "intervals.best_on_others": (None, {"scores": X[0]}),
        "patching.Ablate": (None, {"layers": [1], "site": "z", "heads": [0], "at": [-1], "reference": PROBLEMS[:3]}),
        "patching.Circuit": (None, {"nodes": circuit.nodes}),
        "patching.Circuit.alone": (circuit, {"source": Problem(321, 456)}),
        "patching.Circuit.removed": (circuit, {"source": Problem(321, 456)}),
        "patching.Circuit.from_result": (None, {"result": patching.find_circuit(**search), "nodes": 3}),
        "patching.Circuit.save": (circuit, {"path": "circuit"}),
        "patching.Circuit.load": (None, {"path": circuit.save("circuit")}),
        "patching.Knockout": (None, {"layers": 1, "heads": [0], "to": [1, 2]}),
        "patching.find_circuit": (None, search),
        "patching.logit_attribution": (None, of_pair),
        "patching.path_patch": (None, of_pair | {"to": [("v", 2, 1)], "layers": 1, "at": -1}),
        "patching.Custom": (None, {"layers": 1, "function": lambda acts, layer: -acts}),
        "patching.Replace": (None, {"layers": 1, "values": X[0, :1]}),
        "patching.Steer": (None, {"layers": 1, "vector": X[0, 0], "subspace": X[0, :2]}),
        "patching.Edit.matched": (zero, {}),
        "patching.Direction.at": (direction, {"layer": 0}),
        "patching.Direction.select": (direction, {"layers": [0]}),
        "patching.Direction.pattern": (direction, {"acts": X}),
        "patching.Direction.check_unseen": (direction, {"prompts": PROBLEMS}),
        "patching.Direction.from_probe": (None, {"probe": probe}),
        "patching.Direction.from_regression": (None, {"fit": interp.fit_regression(X, numbers)}),
        "patching.Direction.save": (direction, {"path": "direction"}),
        "patching.Direction.load": (None, {"path": direction.save("direction")}),
        "patching.apply": (None, {"model": model, "edits": zero}),
        "patching.ablate": (None, run | {"layers": 1, "subspace": X[0, 0], "reference": PROBLEMS[:3]}),
        "patching.attribute": (None, pairs | {"min_gap": 0.0, "top": 1}),
        "patching.fit_das": (None, pairs | {"feature": CARRY, "steps": 1}),
        "patching.interchange": (None, pairs | {"feature": CARRY, "directions": ["full"]}),
        "patching.measure": (None, run | {"variants": {"zero": zero}}),
        "patching.sweep": (None, pairs | {"min_gap": 0.0, "at": -1}),
        "patching.usable_pairs": (None, {"model": model, "pairs": PAIRS}),
    }


@pytest.fixture(scope="module")
def calls(load, checkpoint, tmp_path_factory):
    with unchecked(), chdir(tmp_path_factory.mktemp("calls")):
        yield ordinary_calls(load("qwen3"), checkpoint("qwen3"))


def called(function, owner, arguments, model):
    """What it returns, once that has been put to use."""
    with interp.with_dictionary(model, TopK(32), layer=1) if function is interp.score_dictionary else nullcontext():
        found = function(**arguments) if owner is None else function(owner, **arguments)
    if hasattr(found, "__enter__") and not isinstance(found, Path):
        with found:
            return interp.logits(model, [PROBLEM])
    if isinstance(found, patching.Edit):
        return called(patching.apply, None, {"model": model, "edits": found}, model)
    return found


def as_numpy(value):
    if isinstance(value, torch.Tensor):
        return value.numpy()
    is_numbers = isinstance(value, list | range) and len(value) and isinstance(value[0], int | float | list)
    return np.array(value)[()] if is_numbers or isinstance(value, int | float) else value


def as_torch(value):
    converted = as_numpy(value)
    return value if converted is value else torch.tensor(converted)


def assert_same(found, expected):
    if isinstance(expected, interp.Result):
        pd.testing.assert_frame_equal(found.table, expected.table)
    elif isinstance(expected, interp.Activations):
        assert torch.equal(found.values, expected.values)
    elif isinstance(
        expected, torch.Tensor | np.ndarray | int | float | str | list | Problem | Prompt | interp.Settings
    ):
        np.testing.assert_equal(np.asarray(found, dtype=object), np.asarray(expected, dtype=object))
    else:
        assert type(found) is type(expected)


CALLED = [(name, function) for name, function in public.callables() if name not in NOT_CALLED]


@pytest.mark.parametrize(("name", "function"), CALLED, ids=dict(CALLED))
def test_numpy_and_torch_stand_for_numbers(calls, model, name, function):
    owner, given = calls[name]
    defaults = {p.name: p.default for p in public.parameters(function) if isinstance(p.default, int | float)}
    expected = called(function, owner, given, model)
    if isinstance(expected, interp.Result):  # row numbers left over from sorting would have become a column
        assert not any("index" in table for table in expected.all_tables.values())
    for convert in (as_numpy, as_torch):
        arguments = {key: convert(value) for key, value in (defaults | given).items()}
        assert_same(called(function, owner, arguments, model), expected)


@pytest.mark.parametrize(("name", "function"), CALLED, ids=dict(CALLED))
def test_a_mistake_is_never_a_raw_exception(calls, model, name, function):
    (owner, given), raw = calls[name], []
    for parameter in public.parameters(function):
        keywords = {"format": ["template", "chat", "bos"], "loading": ["dtype"]}.get(parameter.name)
        for argument in keywords if parameter.kind is inspect.Parameter.VAR_KEYWORD else [parameter.name]:
            for mistake in MISTAKES:
                if mistake is len and "Callable" in str(parameter.annotation):
                    continue  # what a user's own function raises is theirs to see
                if mistake is None and parameter.default is None and argument not in given:
                    continue  # that is the ordinary call
                is_nothing = mistake is None or (isinstance(mistake, list) and not mistake)
                if is_nothing and (name, argument) in (("run", "studies"), ("run", "models"), ("load_model", "name")):
                    continue  # that is the main studies, or the default model
                try:
                    with warnings.catch_warnings():
                        warnings.simplefilter("ignore", InterpWarning)
                        called(function, owner, given | {argument: mistake}, model)
                except InterpError:
                    pass
                except Exception as error:
                    raw.append(f"{argument}={' '.join(repr(mistake).split())[:14]}: {error!r:.70}")
    assert not raw, "\n".join(raw)


def test_a_value_stands_for_what_it_plainly_means(model, tmp_path):
    assert len(interp.sample_problems(1e1)) == 10 and interp.Result("own", TABLE, findings=None).findings == ()
    assert interp.intervals.mean("a", {"x": 1, "y": 3}.values())["a"] == 2
    assert isinstance(patching.Direction("own", np.ones((1, 1, 32), dtype="float32"), (1,)).basis, torch.Tensor)
    for cache, entries in ((False, 0), (True, 1)):
        interp.capture(model, [PROBLEM], cache=cache)
        assert len(interp.Cache().entries()) == entries


def test_a_refusal_names_the_argument(model):
    with pytest.raises(InputError, match="noising must be True or False, not 'false'"):
        patching.sweep(model, PAIRS, noising="false")
    with pytest.raises(InputError, match="not a table"):
        interp.capture(model, pd.DataFrame({"a": [1, 2, 3], "b": [4, 5, 6]}))
