"""Find where a language model keeps numbers and carries, and test whether it uses them."""

import importlib
from typing import TYPE_CHECKING, Any

from interp import code_hash  # it notes what the files hold, before any of them is run

# Names load on first use, so that `interp --help` does not wait for torch.
_EXPORTS = {
    "engine.activations": ["Activations"],
    "engine.cache": ["Cache"],
    "engine.capture": ["capture", "capture_each"],
    "engine.characters": ["character_tokenizer"],
    "engine.decoding": ["generate"],
    "engine.scoring": ["solves"],
    "engine.inspection": ["provenance", "tokens"],
    "engine.loading": ["load_model"],
    "engine.logits": ["logits"],
    "engine.model": ["Model"],
    "engine.options": ["configure", "reusing_prefixes", "reusing_runs"],
    "engine.positions": ["Format"],
    "errors": ["InputError", "InterpError", "InterpWarning", "ModelError", "StorageError"],
    "measures.answers": ["answers"],
    "measures.decodability": ["fit_probes"],
    "measures.geometry": ["fit_basis", "fourier_spectrum"],
    "measures.lens": ["logit_lens", "top_tokens"],
    "measures.number_bases": ["number_bases"],
    "measures.orderliness": ["orderliness", "orderliness_chance", "orderliness_null"],
    "measures.probes": ["Probe", "train_probe"],
    "measures.projection": ["project"],
    "measures.regression": ["Regression", "fit_regression"],
    "measures.shapes": ["find_decline", "find_late_rise", "find_onset"],
    "progress": ["advance_study", "progress_bars"],
    "report.comparison": ["compare"],
    "report.page": ["write_report"],
    "results.result": ["Result"],
    "results.tensors": ["across_models"],
    "runs": ["run"],
    "studies.catalogue": ["compare_accounts", "run_study"],
    "studies.settings": ["Settings"],
    "tasks.arithmetic.accounts": ["ACCOUNTS", "Account"],
    "tasks.arithmetic.datasets": [
        "borrow_problems",
        "carry_problems",
        "product_problems",
        "sample_problems",
        "structure",
        "structure_problems",
        "sum_problems",
    ],
    "tasks.arithmetic.pairs": ["cascade_pairs", "digit_pairs"],
    "tasks.arithmetic.places": ["PLACES"],
    "tasks.arithmetic.problem": ["Problem"],
    "tasks.features": ["Feature", "feature_pairs"],
    "tasks.files": ["read_contexts", "read_items", "read_problems"],
    "tasks.prompts": ["Prompt"],
    "tasks.sequences": ["CONTEXTS", "sequence"],
    "tasks.splits": ["split_problems", "split_prompts"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
_MODULES = {"charts": "results.charts", "intervals": "results.intervals", "patching": "patching"}

if TYPE_CHECKING:
    from interp import patching
    from interp.engine.activations import Activations
    from interp.engine.cache import Cache
    from interp.engine.capture import capture, capture_each
    from interp.engine.characters import character_tokenizer
    from interp.engine.decoding import generate
    from interp.engine.inspection import provenance, tokens
    from interp.engine.loading import load_model
    from interp.engine.logits import logits
    from interp.engine.model import Model
    from interp.engine.options import configure, reusing_prefixes, reusing_runs
    from interp.engine.positions import Format
    from interp.engine.scoring import solves
    from interp.errors import InputError, InterpError, InterpWarning, ModelError, StorageError
    from interp.measures.answers import answers
    from interp.measures.decodability import fit_probes
    from interp.measures.geometry import fit_basis, fourier_spectrum
    from interp.measures.lens import logit_lens, top_tokens
    from interp.measures.number_bases import number_bases
    from interp.measures.orderliness import orderliness, orderliness_chance, orderliness_null
    from interp.measures.probes import Probe, train_probe
    from interp.measures.projection import project
    from interp.measures.regression import Regression, fit_regression
    from interp.measures.shapes import find_decline, find_late_rise, find_onset
    from interp.progress import advance_study, progress_bars
    from interp.report.comparison import compare
    from interp.report.page import write_report
    from interp.results import charts, intervals
    from interp.results.result import Result
    from interp.results.tensors import across_models
    from interp.runs import run
    from interp.studies.catalogue import compare_accounts, run_study
    from interp.studies.settings import Settings
    from interp.tasks.arithmetic.accounts import ACCOUNTS, Account
    from interp.tasks.arithmetic.datasets import (
        borrow_problems,
        carry_problems,
        product_problems,
        sample_problems,
        structure,
        structure_problems,
        sum_problems,
    )
    from interp.tasks.arithmetic.pairs import cascade_pairs, digit_pairs
    from interp.tasks.arithmetic.places import PLACES
    from interp.tasks.arithmetic.problem import Problem
    from interp.tasks.features import Feature, feature_pairs
    from interp.tasks.files import read_contexts, read_items, read_problems
    from interp.tasks.prompts import Prompt
    from interp.tasks.sequences import CONTEXTS, sequence
    from interp.tasks.splits import split_problems, split_prompts
else:
    __all__ = sorted([*_HOMES, *_MODULES])

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("interp")
        if name not in __all__:
            raise AttributeError(f"module 'interp' has no attribute {name!r}")
        module = importlib.import_module(f"interp.{_MODULES.get(name) or _HOMES[name]}")
        return module if name in _MODULES else getattr(module, name)

    def __dir__() -> list[str]:
        return __all__
