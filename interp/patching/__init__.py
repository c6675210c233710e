"""Causal tests: edit a model's activations, to find out which of them the model uses."""

from interp.patching.ablation import ablate
from interp.patching.attribution import attribute
from interp.patching.circuits.circuit import Circuit
from interp.patching.circuits.logit_attribution import logit_attribution
from interp.patching.circuits.paths import path_patch
from interp.patching.circuits.search import find_circuit
from interp.patching.edits.applying import apply
from interp.patching.edits.directions import Direction, fit_direction
from interp.patching.edits.erasure import Erasure, fit_erasure
from interp.patching.edits.kinds import Ablate, Custom, Edit, Replace, Steer
from interp.patching.edits.knockout import Knockout
from interp.patching.measurement import measure
from interp.patching.model_comparison import compare_models
from interp.patching.neurons.groups import ablate_neurons
from interp.patching.neurons.ranking import top_neurons
from interp.patching.pairs import Usable, usable_pairs
from interp.patching.swaps.das import fit_das
from interp.patching.swaps.interchange import interchange
from interp.patching.sweeps import sweep

__all__ = [
    "Ablate",
    "Circuit",
    "Custom",
    "Direction",
    "Edit",
    "Erasure",
    "Knockout",
    "Replace",
    "Steer",
    "Usable",
    "ablate",
    "ablate_neurons",
    "apply",
    "attribute",
    "compare_models",
    "find_circuit",
    "fit_das",
    "fit_direction",
    "fit_erasure",
    "interchange",
    "logit_attribution",
    "measure",
    "path_patch",
    "sweep",
    "top_neurons",
    "usable_pairs",
]
