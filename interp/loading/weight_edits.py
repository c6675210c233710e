"""Making a converted model's weights safe to edit and to process, where TransformerLens's own code is not."""

from functools import cache, partial
from typing import Any

from transformer_lens import HookedTransformer
from transformer_lens.components import GroupedQueryAttention
from transformer_lens.utilities.architectures import POST_NORM_ARCHITECTURES

from interp.core.errors import ModelError
from interp.engine.checks.reference import Reference
from interp.loading.weight_copies import ReadOnlyCopy


class UngroupedAttention(GroupedQueryAttention):
    """With a key-value head for each query head, `W_K` can be the weight itself, and not a copy that ignores edits."""

    W_K = property(lambda self: self._W_K)
    W_V = property(lambda self: self._W_V)
    b_K = property(lambda self: self._b_K)
    b_V = property(lambda self: self._b_V)


def _read_only(weight: Any) -> property:
    return property(lambda attention: ReadOnlyCopy.of(partial(weight.fget, attention)), weight.fset)


class SharedKeyAttention(GroupedQueryAttention):
    """`W_K` and its kin repeat each shared head for every query head. They are copies, so an edit to them raises."""

    W_K = _read_only(GroupedQueryAttention.W_K)
    W_V = _read_only(GroupedQueryAttention.W_V)
    b_K = _read_only(GroupedQueryAttention.b_K)
    b_V = _read_only(GroupedQueryAttention.b_V)


_STACKS = "W_Q", "W_K", "W_V", "W_O", "W_in", "W_out", "b_Q", "b_K", "b_V", "b_O", "b_in", "b_out"


@cache
def _guard_stacks() -> None:
    """`model.W_V` and its kin stack copies of the blocks' weights, so on a model that we loaded an edit to them raises.

    They are properties, which only a class can hold, and such a model must stay a plain `HookedTransformer`.
    """

    def guarded(stack: Any, model: HookedTransformer) -> Any:
        return ReadOnlyCopy.of(partial(stack, model)) if "_has_read_only_stacks" in vars(model) else stack(model)

    for name in _STACKS:
        original = getattr(HookedTransformer, name)
        setattr(HookedTransformer, name, property(partial(guarded, original.fget), doc=original.__doc__))


def make_editable(model: HookedTransformer) -> None:
    _guard_stacks()
    vars(model)["_has_read_only_stacks"] = True
    for block in model.blocks:
        if type(block.attn) is GroupedQueryAttention:
            block.attn.__class__ = UngroupedAttention if block.attn.repeat_kv_heads == 1 else SharedKeyAttention
    model.process_weights_ = partial(_process_weights, model)  # type: ignore[method-assign]


def _process_weights(
    model: HookedTransformer,
    fold_ln: bool = True,
    center_writing_weights: bool = True,
    center_unembed: bool = True,
    refactor_factored_attn_matrices: bool = False,
) -> None:
    """`process_weights_`, less the steps that would change what this architecture predicts."""
    cfg, before = model.cfg, Reference.of_own(model)
    norms_come_first = cfg.original_architecture not in POST_NORM_ARCHITECTURES
    has_sinks = any("sinks" in name for name in model.state_dict())  # attention then sums to less than 1
    model.load_and_process_state_dict(
        model.state_dict(),
        fold_ln=fold_ln and norms_come_first,
        center_writing_weights=center_writing_weights and norms_come_first,
        center_unembed=center_unembed and cfg.output_logits_soft_cap <= 0,
        fold_value_biases=not has_sinks,
        refactor_factored_attn_matrices=refactor_factored_attn_matrices,
    )
    if error := before.mismatch(model, Reference.of_own(model).logits):
        raise ModelError(
            f"processing has moved the log-probabilities of {cfg.model_name} by {error:.1%}. "
            "Load it again, and use it unprocessed."
        )
