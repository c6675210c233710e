"""Tiny seeded checkpoints of many architectures, and what Hugging Face computes at each of their sites."""

import re
from contextlib import ExitStack
from functools import partial

import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM

GROUPED = {"num_key_value_heads": 2}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
HEADS = GROUPED | {"head_dim": 8}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}

# A name is the model type, with what is special about this checkpoint in brackets.
CONFIGS = {
    "apertus": GROUPED,
    "arcee": GROUPED,
    "bloom": {},
    "codegen": {"rotary_dim": 4},
    "cohere": {"logit_scale": 0.25},
    "cohere2": HEADS | {"sliding_window": 5},
    "deepseek_v3": EXPERTS
    | LATENT
    | {"num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
    "exaone4": GROUPED,
    "falcon": {},
    "falcon (ALiBi)": {"alibi": True, "parallel_attn": False, "multi_query": False, "bias": True},
    "gemma": HEADS,
    "gemma2": HEADS | {"sliding_window": 5},
    "gemma3_text": HEADS | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "glm4": HEADS,
    "gpt2": {"n_inner": 48},
    "gpt_bigcode": {"n_inner": 48},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 5},
    "gpt_neox": {},
    "gpt_oss": HEADS | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
    "gptj": {"rotary_dim": 4},
    "granite": {"logits_scaling": 8.0, "residual_multiplier": 0.22, "embedding_multiplier": 3.0},
    "granitemoehybrid": MAMBA | tiny.GRANITE_4 | {"layer_types": ["attention", "attention"]},
    "granitemoehybrid (Mamba)": MAMBA
    | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 48}
    | {"position_embedding_type": "rope", "num_local_experts": 0},
    "jamba": GROUPED | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4, "mamba_d_state": 4},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "llama": GROUPED,
    "llama (biases)": GROUPED | {"attention_bias": True, "mlp_bias": True},
    "mamba": {"state_size": 4},
    "mistral": GROUPED,
    "mixtral": GROUPED | {"num_local_experts": 4},
    "mpt": {},
    "nemotron": GROUPED,
    "nemotron_h": HEADS | {"layers_block_type": ["attention", "mlp"]},
    "olmo": {},
    "olmo2": {},
    "olmo3": GROUPED,
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "openai-gpt": {},
    "opt": {"ffn_dim": 48},
    "opt (projected, post-norm)": {"ffn_dim": 48, "word_embed_proj_dim": 16, "do_layer_norm_before": False},
    "persimmon": {},
    "phi": {},
    "phi3": {},
    "qwen2": GROUPED,
    "qwen2_moe": GROUPED
    | EXPERTS
    | {"num_experts": 4, "shared_expert_intermediate_size": 48}
    | {"use_sliding_window": True, "sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3": HEADS,
    "qwen3_moe": HEADS | EXPERTS | {"num_experts": 4},
    "rwkv": {},
    "smollm3": GROUPED,
    "stablelm": GROUPED,
    "starcoder2": GROUPED,
    "xglm": {"ffn_dim": 48},
}


def save(name, folder, words=None, **changes):
    model_type, words = name.partition(" ")[0], words or tiny.tokenizer("digits")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
    sizes |= {"intermediate_size": 48, "vocab_size": len(words), "bos_token_id": 0, "eos_token_id": 1}
    known = AutoConfig.for_model(model_type)
    sizes = {key: value for key, value in sizes.items() if hasattr(known, key)}
    config = AutoConfig.for_model(model_type, **sizes | {"pad_token_id": 1} | CONFIGS[name] | changes)
    model = AutoModelForCausalLM.from_config(config)
    tiny.randomise(model)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


_PROJECTIONS = {
    "q": "q_proj|c_attn|query_key_value|qkv_proj|Wqkv",
    "k": "k_proj|c_attn|query_key_value|qkv_proj|Wqkv",
    "v": "v_proj|c_attn|query_key_value|qkv_proj|Wqkv",
    "z": r"o_proj|(attn|attention)\.(out_proj|c_proj|dense)",
    "pre": "gate_proj|gate_up_proj|up_proj|c_fc|dense_h_to_4h|fc1|fc_in|w1|input_linear",
    "pre_linear": "up_proj|gate_up_proj|w3|input_linear",
    "post": r"down_proj|mlp\.c_proj|dense_4h_to_h|fc2|fc_out|w2|output_linear",
}
"""The linear layer that each site comes out of or, for `z` and `post`, goes into. The first name to match counts."""


class Oracle:
    """Hugging Face's own model, with torch's hooks on its modules. Tensors are shaped (position, width)."""

    def __init__(self, folder):
        self.hf = tiny.hugging_face(folder)
        self.blocks = next(part for part in self.hf.modules() if isinstance(part, torch.nn.ModuleList))

    @torch.no_grad()
    def run(self, tokens, module=None, side="out", zeroed=()):
        """The logits or, given a module, its input or output. `zeroed` lists a module, a side and columns to zero."""
        kept = []
        with ExitStack() as stack:
            for target, target_side, columns in zeroed:
                stack.enter_context(_hook(target, target_side, partial(_zeroed, columns)))
            if module is not None:
                stack.enter_context(_hook(module, side, lambda acts: kept.append(acts.clone()) or acts))
            logits = self.hf(torch.tensor([tokens]), use_cache=False).logits[0]
        return logits if module is None else kept[0].reshape(len(tokens), -1)

    def projection(self, site, layer):
        parts = dict(self.blocks[layer - 1].named_modules())
        for name in re.split(r"\|(?![^(]*\))", _PROJECTIONS[site]):
            if found := [part for key, part in parts.items() if re.search(rf"(^|\.|self_){name}$", key)]:
                return found[0]
        raise LookupError(site)

    def is_mixture(self, layer):
        return any(name.endswith("experts") for name, _ in self.blocks[layer - 1].named_modules())

    def silenced(self, site, layer):
        """The module, side and columns to zero so that a sublayer writes nothing."""
        if site == "mlp_out" and self.is_mixture(layer):
            return next(p for p in self.blocks[layer - 1].children() if hasattr(p, "experts")), "out", slice(None)
        return self.projection("z" if site == "attn_out" else "post", layer), "out", slice(None)

    def stream(self, tokens, site, layer):
        block = self.blocks[layer - 1]
        pre, post = self.run(tokens, block, "in"), self.run(tokens, block)
        if site in ("resid_pre", "resid_post"):
            return pre if site == "resid_pre" else post
        try:
            mid = self.run(tokens, block, zeroed=[self.silenced("mlp_out", layer)])
        except LookupError:  # the block has no MLP
            mid = post
        return {"resid_mid": mid, "attn_out": mid - pre, "mlp_out": post - mid}[site]

    @torch.no_grad()
    def patterns(self, tokens):
        """The attention pattern of each block that has one, shaped (query, head, key)."""
        found = self.hf(torch.tensor([tokens]), output_attentions=True, use_cache=False).attentions
        return [one[0].transpose(0, 1) for one in found if one is not None]


def _zeroed(columns, acts):
    acts = acts.clone()
    acts[..., columns] = 0
    return acts


def _hook(module, side, change):
    def before(_, args, kwargs):
        if args:
            return (change(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": change(kwargs["hidden_states"])}

    def after(_, __, output):
        return change(output) if isinstance(output, torch.Tensor) else (change(output[0]), *output[1:])

    if side == "in":
        return module.register_forward_pre_hook(before, with_kwargs=True)
    return module.register_forward_hook(after)
