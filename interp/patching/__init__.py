"""Writing to a model's activations, to test which of them it uses."""

from interp.patching.ablation import ablate
from interp.patching.alignment import Usable, usable_pairs
from interp.patching.applying import apply
from interp.patching.attribution import attribute
from interp.patching.circuit_search import find_circuit
from interp.patching.circuits import Circuit
from interp.patching.das import fit_das
from interp.patching.direct_attribution import logit_attribution
from interp.patching.directions import Direction, fit_direction
from interp.patching.edits import Ablate, Custom, Edit, Replace, Steer
from interp.patching.knockout import Knockout
from interp.patching.measurement import measure
from interp.patching.paths import path_patch
from interp.patching.swaps import interchange
from interp.patching.sweeps import sweep

__all__ = [
    "Ablate",
    "Circuit",
    "Custom",
    "Direction",
    "Edit",
    "Knockout",
    "Replace",
    "Steer",
    "Usable",
    "ablate",
    "apply",
    "attribute",
    "find_circuit",
    "fit_das",
    "fit_direction",
    "interchange",
    "logit_attribution",
    "measure",
    "path_patch",
    "sweep",
    "usable_pairs",
]
