"""The circuit methods as plain loops of TransformerLens hooks, on one pair of prompts. Blocks count from 0 here."""

import copy
import functools
import itertools

import torch
from transformer_lens import HookedRootModule
from transformer_lens.hook_points import HookPoint

import interp

TEMPLATE = "Q:{a}+{b}="
PAIR = interp.Problem(123, 456), interp.Problem(723, 156)
OPTIONS = {"template": TEMPLATE, "min_gap": 0}


@functools.cache
def with_split_inputs(model):
    """A copy of the model in which every query head has its own keys and values, and every receiver its own input."""
    model = copy.deepcopy(model, {id(model.tokenizer): model.tokenizer})
    model.set_ungroup_grouped_query_attention(True)
    model.set_use_split_qkv_input(True)
    model.set_use_hook_mlp_in(True)
    model.set_use_attn_result(True)
    return model


class HookedHuggingFace(HookedRootModule):
    """Hugging Face's own Granite or OLMo 2, with the few hook points that `ByHand` needs, on torch's hooks."""

    def __init__(self, hf):
        super().__init__()
        self.hf, self.blocks = hf, torch.nn.ModuleList(map(self.points_of, hf.model.layers))
        self.setup()

    @staticmethod
    def points_of(layer):
        block = torch.nn.ModuleDict({f"hook_{name}": HookPoint() for name in ("resid_pre", "mlp_in", "mlp_out")})
        block["attn"] = torch.nn.ModuleDict({"hook_z": HookPoint()})
        mlp, scale = getattr(layer, "shared_mlp", None) or layer.mlp, getattr(layer, "residual_multiplier", 1)
        is_olmo = hasattr(layer, "post_feedforward_layernorm")
        first, last = (mlp, layer.post_feedforward_layernorm) if is_olmo else (layer.post_attention_layernorm, mlp)
        by_head = -1, layer.self_attn.head_dim

        layer.register_forward_pre_hook(lambda _, args: block.hook_resid_pre(args[0]))
        first.register_forward_pre_hook(lambda _, args: block.hook_mlp_in(args[0]))
        last.register_forward_hook(lambda _, __, out: block.hook_mlp_out(out * scale) / scale)
        layer.self_attn.o_proj.register_forward_pre_hook(
            lambda _, args: block.attn.hook_z(args[0].unflatten(-1, by_head)).flatten(-2)
        )
        return block

    def forward(self, tokens_or_stream, start_at_layer=None):
        if start_at_layer is None:
            return self.hf(tokens_or_stream, use_cache=False).logits
        embeddings = tokens_or_stream / getattr(self.hf.config, "embedding_multiplier", 1)
        return self.hf(inputs_embeds=embeddings, use_cache=False).logits


class ByHand:
    """The runs of one pair, and the effects of patches on it, on the scale from base (0) to source (1).

    Given `hf`, a `HookedHuggingFace`, the runs are that model's.
    """

    def __init__(self, model, pair=PAIR, hf=None):
        tables = [interp.tokens(model, problem, template=TEMPLATE) for problem in pair]
        self.base, self.source = (torch.tensor([table.query("part != 'answer'").id.tolist()]) for table in tables)
        self.answers = [int(table.query("part == 'answer'").id.iloc[0]) for table in tables]
        self.tokens = tables[0].query("part != 'answer'")
        self.model = hf or with_split_inputs(model)
        (self.start, self.in_base), (self.end, self.in_source) = self.cached(self.base), self.cached(self.source)
        self.blocks, self.heads = range(model.cfg.n_layers), range(model.cfg.n_heads)

    def gap(self, logits):
        return logits[0, -1, self.answers[1]] - logits[0, -1, self.answers[0]]

    @torch.no_grad()
    def cached(self, tokens, hooks=(), names=None):
        with self.model.hooks(list(hooks)):
            logits, cache = self.model.run_with_cache(tokens, names_filter=names)
        return float(self.gap(logits)), cache

    @torch.no_grad()
    def effect(self, tokens, hooks):
        gap = float(self.gap(self.model.run_with_hooks(tokens, fwd_hooks=hooks)))
        return (gap - self.start) / (self.end - self.start)

    def positions(self, name):
        return [row.position for row in self.tokens.itertuples() if name == "all" or name in row.names.split()]

    def path(self, sender, receivers, positions, freeze_mlps=False):
        """Wang et al.'s three runs. With no receivers, the second gives the answer."""
        names = [output("head", block) for block in self.blocks]
        names += [output("mlp", block) for block in self.blocks if freeze_mlps]
        hooks = [put(name, self.in_base) for name in names]
        kind, block, head = sender
        hooks.append(put(output(kind, block), self.in_source, positions, head))
        if not receivers:
            return self.effect(self.base, hooks)
        inputs = [(f"blocks.{k}.hook_{'mlp_in' if site == 'mlp' else site + '_input'}", h) for site, k, h in receivers]
        _, seen = self.cached(self.base, hooks, [name for name, _ in inputs])
        return self.effect(self.base, [put(name, seen, positions, head) for name, head in inputs])

    def scores(self, steps):
        """Integrated gradients, by block, head (None for the MLP) and position."""
        names, found = [output(kind, block) for block in self.blocks for kind in ("head", "mlp")], {}
        first, last = (cache["blocks.0.hook_resid_pre"] for cache in (self.in_base, self.in_source))
        slopes = dict.fromkeys(names, 0)
        for step in range(steps):
            seen = {}
            point = (first + (step + 0.5) / steps * (last - first)).requires_grad_()
            with self.model.hooks(
                [(name, lambda acts, hook, seen=seen: seen.update({hook.name: acts})) for name in names]
            ):
                gap = self.gap(self.model(point, start_at_layer=0))
            for name, slope in zip(names, torch.autograd.grad(gap, [seen[name] for name in names]), strict=True):
                slopes[name] += slope / steps / (self.end - self.start)
        for block, position in itertools.product(self.blocks, self.positions("all")):
            by_head, mlp = (
                (slopes[name] * (self.in_source[name] - self.in_base[name]))[0, position].sum(-1).tolist()
                for name in (output("head", block), output("mlp", block))
            )
            found |= {(block, head, position): score for head, score in [*enumerate(by_head), (None, mlp)]}
        return found

    def ablated(self, nodes):
        """The effect when the source runs, and these (block, head, position) take the base's outputs."""
        hooks = [put(output("mlp" if h is None else "head", k), self.in_base, [i], h) for k, h, i in nodes]
        return self.effect(self.source, hooks)


def output(kind, block):
    sites = {"head": "attn.hook_z", "mlp": "hook_mlp_out", "embedding": "hook_resid_pre"}
    return f"blocks.{max(block, 0)}.{sites[kind]}"


def put(name, cache, positions=slice(None), head=None):
    def hook(acts, hook):
        acts, index = acts.clone(), (0, positions) if head is None else (0, positions, head)
        acts[index] = cache[name][index]
        return acts

    return name, hook
