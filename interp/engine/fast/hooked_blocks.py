"""TransformerLens's transformer block, computed on the nodes of a prefix tree from the block's own weights.

It follows `TransformerBlock.forward` of TransformerLens 3.9 step by step, in fewer and larger operations. Few modules'
`forward` is called, so `is_standard` must turn away every model on which that would do anything else.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import Identity, Module, ModuleList
from transformer_lens.hook_points import HookPoint
from transformer_lens.utilities.activation_functions import XIELU, gelu_new
from transformer_lens.utilities.architectures import POST_NORM_ARCHITECTURES

from interp.engine.fast.kernels import FastKernels, linear
from interp.engine.fast.tiles import Tiles
from interp.engine.fast.tree import Branch, KeysAndValues, join
from interp.models.hooks import has_backward_hooks
from interp.models.model import HookedTransformer, components
from interp.models.wiring import is_stock

_PACKED_MODULES = "embed", "hook_embed", "pos_embed", "hook_pos_embed", "blocks"
_UNSUPPORTED = "use_dynamic_ntk_rope", "use_logn_attn", "load_in_4bit"


def is_standard(model: Module) -> bool:
    """True if the model's blocks compute what `_Block` does: none of their modules or methods has been replaced."""
    if type(model) is not HookedTransformer or model.cfg.positional_embedding_type not in ("standard", "rotary"):
        return False
    if any(getattr(model.cfg, name) for name in _UNSUPPORTED):
        return False
    waiting: list[tuple[str, Any]] = [item for item in model._modules.items() if item[0] in _PACKED_MODULES]
    while waiting:
        name, part = waiting.pop()
        if name == "mlp" and _is_mixture(part):  # its own `forward` is called
            continue
        if not isinstance(part, _allowed_classes(name)) or "forward" in vars(part):
            return False
        if name == "attn" and isinstance(part.attn_scale, Tensor):
            return False
        waiting += part._modules.items()
    return is_stock(model) and not has_backward_hooks(model)


def _is_mixture(mlp: Module) -> bool:
    return "experts" in mlp._modules and type(mlp).__module__.startswith("transformer_lens.")


def _allowed_classes(name: str) -> tuple[type[Module], ...]:
    """The classes that a standard model's module of this name may have."""
    if name in ("ln", "ln1", "ln2", "ln1_post", "ln2_post", "q_norm", "k_norm"):
        return components.LayerNorm, components.LayerNormPre, components.RMSNorm, components.RMSNormPre, Identity
    classes: dict[str, tuple[type[Module], ...]] = {
        "attn": (components.Attention, components.GroupedQueryAttention),
        "mlp": (components.MLP, components.GatedMLP),
        "act_fn": (XIELU,),
        "embed": (components.Embed,),
        "pos_embed": (components.PosEmbed,),
        "blocks": (ModuleList,),
    }
    return classes.get(name) or (components.TransformerBlock if name.isdigit() else HookPoint,)


class HookedBlocks:
    """The blocks of a `HookedTransformer`, on the nodes of some branches."""

    def __init__(self, model: Any, branches: Sequence[Branch], first: int) -> None:
        self.model, self.tiles = model, Tiles(branches, first)

    def embed(self, tokens: Int[Tensor, "node"], positions: Int[Tensor, "node"]) -> Float[Tensor, "node d_model"]:
        stream = self.model.embed(tokens[None].to(self.model.W_E.device))[0]
        if self.model.cfg.positional_embedding_type == "standard":
            return stream + self.model.W_pos[positions].to(stream.device)
        return stream

    def run(
        self,
        layer: int,
        stream: Float[Tensor, "node d_model"],
        earlier: list[KeysAndValues],
        visit: Callable[[str, Tensor], Tensor],
        sites: Collection[str],
        mlp_nodes: list[int] | None,
    ) -> Float[Tensor, "node d_model"]:
        """Run a layer's block on the first `len(stream)` nodes.

        Args:
            layer: The layer.
            stream: The block's input.
            earlier: The keys and values of the nodes that are numbered before these.
            visit: Takes a site's activations, or the new `keys` or `values`, and returns those to go on with.
            sites: The sites that must be visited. Others may be too.
            mlp_nodes: If given, only these nodes need the MLP's output. It is zero for the others.
        """
        return _Block(self.model.blocks[layer - 1], self.tiles, earlier, visit, "attn_scores" in sites, mlp_nodes)(
            stream
        )


@dataclass(frozen=True)
class _Block:
    """One call of a block, with the arguments of `HookedBlocks.run`."""

    block: Any
    tiles: Tiles
    earlier: list[KeysAndValues]
    visit: Callable[[str, Tensor], Tensor]
    edits_scores: bool
    mlp_nodes: list[int] | None

    def __call__(self, stream: Float[Tensor, "node d_model"]) -> Float[Tensor, "node d_model"]:
        block, cfg = self.block, self.block.cfg
        stream = self.visit("resid_pre", stream.to(block.attn.W_O.device))
        attn_out = self.visit("attn_out", self._with_norms("ln1", self._attention, stream))
        if cfg.attn_only:
            return stream + attn_out
        if cfg.parallel_attn_mlp:
            return stream + attn_out + self._mlp_out(stream)
        stream = self.visit("resid_mid", stream + attn_out)
        return stream + self._mlp_out(stream)

    def _with_norms(self, name: str, compute: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Run a sublayer with its norms. Most models norm its input, OLMo 2 its output, and Gemma 2 both."""
        norm, cfg = getattr(self.block, name), self.block.cfg
        is_after = cfg.original_architecture in POST_NORM_ARCHITECTURES
        out = compute(x if is_after else _normed(norm, x))
        if cfg.use_normalization_before_and_after:
            out = _normed(getattr(self.block, f"{name}_post"), out)
        return _normed(norm, out) if is_after else out

    def _mlp_out(self, stream: Tensor) -> Tensor:
        if self.mlp_nodes is None:
            return self.visit("mlp_out", self._with_norms("ln2", self._mlp, stream))
        out = torch.zeros_like(stream)
        if self.mlp_nodes:
            out[self.mlp_nodes] = self._with_norms("ln2", self._mlp, stream[self.mlp_nodes]).to(out)
        return self.visit("mlp_out", out)

    def _mlp(self, x: Tensor) -> Tensor:
        mlp = self.block.mlp
        if _is_mixture(mlp):
            with FastKernels():
                return mlp(x[None])[0]
        act_fn = partial(F.gelu, approximate="tanh") if mlp.act_fn is gelu_new else mlp.act_fn
        is_gated = isinstance(mlp, components.GatedMLP)
        pre = self.visit("pre", linear(x, mlp.W_gate.T) if is_gated else linear(x, mlp.W_in.T, mlp.b_in))
        post = act_fn(pre[None])[0]
        if mlp.cfg.is_layer_norm_activation():
            post = _normed(mlp.ln, post)
        elif is_gated:
            post = torch.addcmul(mlp.b_in.detach(), post, self.visit("pre_linear", linear(x, mlp.W_in.T)))
        return linear(self.visit("post", post), mlp.W_out.T, mlp.b_out)

    def _attention(self, x: Tensor) -> Tensor:
        attn, cfg = self.block.attn, self.block.attn.cfg
        is_grouped = isinstance(attn, components.GroupedQueryAttention) and not cfg.ungroup_grouped_query_attention
        q = self.visit("q", _by_head(x, attn.W_Q, attn.b_Q))
        k = self.visit("k", _by_head(x, attn._W_K, attn._b_K) if is_grouped else _by_head(x, attn.W_K, attn.b_K))
        v = self.visit("v", _by_head(x, attn._W_V, attn._b_V) if is_grouped else _by_head(x, attn.W_V, attn.b_V))
        if cfg.use_qk_norm:
            q, k = _normed(attn.q_norm, q), _normed(attn.k_norm, k)
        elif attn.q_norm is not None:  # OLMo 2 normalises all the heads together
            q, k = _normed(attn.q_norm, q.flatten(1)).view_as(q), _normed(attn.k_norm, k.flatten(1)).view_as(k)
        if cfg.clip_qkv is not None:
            q, k, v = (one.clamp(-cfg.clip_qkv, cfg.clip_qkv) for one in (q, k, v))

        # Scores are computed in float32 at least. `precision.float32_scores` says why.
        q, k = (one.to(torch.promote_types(one.dtype, torch.float32)) for one in (q, k))
        window = cfg.window_size if attn.attn_type == "local" else None
        if cfg.positional_embedding_type == "rotary":
            q, k = self._rotated(q, k, self.tiles.layout(x.device, window).positions[: len(x)])
        z = self.tiles.attend(
            q,
            *join(*self.earlier, (self.visit("keys", k), self.visit("values", v))),
            scale=float(attn.attn_scale),
            soft_cap=cap if (cap := cfg.attn_scores_soft_cap) and cap > 0 else None,
            window=window,
            sinks=attn.sinks.detach() if cfg.use_attention_sinks else None,
            edit_scores=partial(self.visit, "attn_scores") if self.edits_scores else None,
        )
        w_out = rearrange(attn.W_O, "head d_head d_model -> d_model (head d_head)")
        return linear(self.visit("z", z).flatten(1), w_out, attn.b_O)

    def _rotated(self, q: Tensor, k: Tensor, positions: Int[Tensor, "node"]) -> list[Tensor]:
        attn, width = self.block.attn, self.block.attn.cfg.rotary_dim
        if len(attn.rotary_cos) < self.tiles.longest:  # this makes TransformerLens extend its table of angles
            attn.apply_rotary(q[None, :1], self.tiles.longest - 1)
        cos, sin = (
            table.to(q.device).index_select(0, positions)[:, None] for table in (attn.rotary_cos, attn.rotary_sin)
        )
        rotated = []
        for x in (q, k):
            turned = torch.addcmul(x[..., :width] * cos, attn.rotate_every_two(x[..., :width]), sin)
            rotated.append(turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], dim=-1))
        return rotated


def _by_head(
    x: Float[Tensor, "node d_model"], weight: Float[Tensor, "head d_model d_head"], bias: Float[Tensor, "head d_head"]
) -> Float[Tensor, "node head d_head"]:
    flat = rearrange(weight, "head d_model d_head -> (head d_head) d_model")
    return linear(x, flat, bias.flatten()).unflatten(1, bias.shape)


def _normed(norm: Any, x: Tensor) -> Tensor:
    if isinstance(norm, components.RMSNorm) and x.dtype == norm.w.dtype:
        return F.rms_norm(x, norm.w.shape, norm.w.detach(), norm.eps)
    if isinstance(norm, components.LayerNorm) and x.dtype == norm.w.dtype:
        return F.layer_norm(x, norm.w.shape, norm.w.detach(), norm.b.detach(), norm.eps)
    return norm(x[None])[0]
