"""Writing to a model's activations, to test which of them it uses."""

from interp.patching.ablation import ablate
from interp.patching.alignment import Usable, usable_pairs
from interp.patching.applying import apply
from interp.patching.attribution import attribute
from interp.patching.das import fit_das
from interp.patching.directions import Direction, fit_direction
from interp.patching.edits import Ablate, Custom, Edit, Replace, Steer
from interp.patching.measurement import measure
from interp.patching.swaps import interchange
from interp.patching.sweeps import sweep

__all__ = [
    "Ablate",
    "Custom",
    "Direction",
    "Edit",
    "Replace",
    "Steer",
    "Usable",
    "ablate",
    "apply",
    "attribute",
    "fit_das",
    "fit_direction",
    "interchange",
    "measure",
    "sweep",
    "usable_pairs",
]
