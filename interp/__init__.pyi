# The public names. `__init__.py` reads this file, and imports each name when it is first used.

from . import patching as patching
from .core.errors import (
    InputError as InputError,
    InterpError as InterpError,
    InterpWarning as InterpWarning,
    ModelError as ModelError,
    StorageError as StorageError,
)
from .core.progress import advance_study as advance_study, progress_bars as progress_bars
from .engine.activations import Activations as Activations
from .engine.cache import Cache as Cache
from .engine.capture import capture as capture, capture_each as capture_each
from .engine.decoding import generate as generate
from .engine.dictionaries.attaching import with_dictionary as with_dictionary
from .engine.fast.reuse import reusing_prefixes as reusing_prefixes, reusing_runs as reusing_runs
from .engine.logits import logits as logits
from .engine.neurons import capture_neurons as capture_neurons, neuron_sizes as neuron_sizes
from .engine.options import configure as configure
from .engine.runner import provenance as provenance
from .engine.scoring import solves as solves
from .explanation.explain import explain as explain
from .loading.load import load_model as load_model
from .loading.random_twin import random_twin as random_twin
from .measures.answers import answers as answers
from .measures.geometry.bases import (
    fit_basis as fit_basis,
    fourier_spectrum as fourier_spectrum,
    number_bases as number_bases,
)
from .measures.geometry.code import NumberCode as NumberCode, fit_code as fit_code
from .measures.geometry.regression import Regression as Regression, fit_regression as fit_regression
from .measures.lens import logit_lens as logit_lens, top_tokens as top_tokens
from .measures.neuron_grid import neuron_grid as neuron_grid
from .measures.orderliness import (
    orderliness as orderliness,
    orderliness_chance as orderliness_chance,
    orderliness_null as orderliness_null,
)
from .measures.probes.cross_validation import fit_probes as fit_probes
from .measures.probes.probe import Probe as Probe, train_probe as train_probe
from .measures.projection import project as project
from .measures.rules import fit_rules as fit_rules
from .measures.shapes import find_decline as find_decline, find_late_rise as find_late_rise, find_onset as find_onset
from .measures.templates import best_template as best_template
from .models.model import Model as Model
from .patching.dictionary_score import score_dictionary as score_dictionary
from .report.comparison import compare as compare
from .report.page import write_report as write_report
from .results import charts as charts, intervals as intervals
from .results.result import Result as Result
from .results.tensors import across_models as across_models
from .runs.run import run as run
from .studies import claims as claims
from .studies.running import compare_accounts as compare_accounts, run_study as run_study
from .studies.settings import Settings as Settings
from .studies.study import Study as Study, study as study
from .tasks.arithmetic.accounts import ACCOUNTS as ACCOUNTS, Account as Account
from .tasks.arithmetic.datasets import (
    borrow_problems as borrow_problems,
    carry_problems as carry_problems,
    product_problems as product_problems,
    sample_problems as sample_problems,
    structure as structure,
    structure_problems as structure_problems,
    sum_problems as sum_problems,
)
from .tasks.arithmetic.pairs import cascade_pairs as cascade_pairs, digit_pairs as digit_pairs
from .tasks.arithmetic.places import PLACES as PLACES
from .tasks.arithmetic.problem import Problem as Problem
from .tasks.arithmetic.rules import ArithmeticRule as ArithmeticRule, arithmetic_rules as arithmetic_rules
from .tasks.features import Feature as Feature, feature_pairs as feature_pairs
from .tasks.files.lists import read_contexts as read_contexts, read_items as read_items
from .tasks.files.problems import read_problems as read_problems
from .tasks.prompts import Prompt as Prompt
from .tasks.sequences import CONTEXTS as CONTEXTS, sequence as sequence
from .tasks.splits import split_problems as split_problems, split_prompts as split_prompts
from .tokenization.characters import character_tokenizer as character_tokenizer
from .tokenization.encoding import tokens as tokens
from .tokenization.positions import Format as Format
