"""Tiny random checkpoints that have each family's real features, and four kinds of tokenizer."""

import string
from unittest.mock import patch

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import interp

CHAT = (
    "{{ bos_token }}Solve 1+1 = 2.\n{% for m in messages %}user: {{ m.content | trim }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def tokenizer(kind, bos=False):
    """`digits` as Qwen, `threes` as Llama 3, `pieces` as SentencePiece, `spaced` as GPT-2."""
    if kind == "pieces":
        vocabulary = ["\N{LOWER ONE EIGHTH BLOCK}", *string.printable.replace(" ", "")]
        split, decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace(prepend_scheme="first")
    else:
        vocabulary = sorted(pre_tokenizers.ByteLevel.alphabet())
        if kind != "digits":
            vocabulary += [f"{n:0{width}}" for width in (2, 3) for n in range(10**width)]
        if kind == "spaced":
            vocabulary += [f"\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}{n}" for n in range(1000)]
        pattern = {"digits": r"\d", "threes": r"\d{1,3}", "spaced": r" ?\d{1,3}"}[kind]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        split = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes])
        decoder = decoders.ByteLevel()
    ids = {token: i for i, token in enumerate(["<s>", "</s>", *vocabulary])}
    core = Tokenizer(models.BPE(ids, [], ignore_merges=True))
    core.pre_tokenizer, core.decoder = split, decoder
    if bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=CHAT)


LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0, 1.3, 2.0, 2.8],
    "long_factor": [1.1, 5.0, 30.0, 60.0],
    "original_max_position_embeddings": 200,
}
GROUPED = {"num_key_value_heads": 2}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "attention_multiplier": 0.2, "logits_scaling": 2.0}
GRANITE_4 = GRANITE | {"num_local_experts": 0, "shared_intermediate_size": 40, "position_embedding_type": "rope"}

# The model type, its tokenizer, whether that adds BOS, and what is special about its config.
FAMILIES = {
    "gpt2": ("gpt2", "spaced", False, {"n_inner": 48}),
    "neox": ("gpt_neox", "digits", False, {"rotary_pct": 0.5}),
    "llama2": ("llama", "pieces", True, {"num_key_value_heads": 4}),
    "llama3": ("llama", "threes", True, {**GROUPED, "rope_theta": 500000.0}),
    "llama3.1": ("llama", "threes", True, {**GROUPED, "rope_parameters": LLAMA_3_ROPE}),
    "mistral-v0.2": ("mistral", "pieces", True, {**GROUPED, "sliding_window": None, "rope_theta": 1e6}),
    "mistral-window": ("mistral", "pieces", True, {**GROUPED, "sliding_window": 5, "head_dim": 16}),
    "qwen2.5": ("qwen2", "digits", False, {**GROUPED, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", "digits", False, {**GROUPED, "head_dim": 16}),
    "gemma2": (
        "gemma2",
        "pieces",
        True,
        {**GROUPED, "head_dim": 16, "sliding_window": 5, "query_pre_attn_scalar": 9}
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "phi3.5": (
        "phi3",
        "pieces",
        False,
        {"num_key_value_heads": 4, "max_position_embeddings": 4096, "original_max_position_embeddings": 200}
        | {"rope_parameters": LONG_ROPE, "sliding_window": 4096},
    ),
    "granite3": ("granite", "digits", False, GROUPED | GRANITE | {"attention_bias": True}),
    "granite4": (
        "granitemoehybrid",
        "threes",
        False,
        GROUPED | GRANITE_4 | {"layer_types": ["attention"] * 3, "tie_word_embeddings": True, "mamba_n_heads": 8},
    ),
    "olmo2": ("olmo2", "threes", False, GROUPED),
}
OTHERS = {
    "gptj": ("gptj", "digits", False, {"rotary_dim": 4}),  # converted by TransformerLens's own table
    "biased-llama": ("llama", "digits", False, {**GROUPED, "attention_bias": True}),  # its biases would be lost
}


def save(family, folder):
    model_type, kind, bos, special = (FAMILIES | OTHERS)[family]
    words = tokenizer(kind, bos)
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "max_position_embeddings": 256}
    sizes |= {} if model_type in ("gpt2", "gptj") else {"intermediate_size": 48}
    ids = {"vocab_size": len(words), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | ids | special))
    randomise(model)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


@torch.no_grad()
def randomise(model):
    """Biases and norms too, since zeros and ones there would hide faults."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        scales = weight.ndim == 1 and name.endswith("weight") and "gemma" not in model.config.model_type
        weight.copy_(0.2 * torch.randn(weight.shape, generator=generator) + scales)


def as_bridge(folder, device="cpu", **options):
    """Load a checkpoint as under TransformerLens 4, where nothing is converted."""
    with patch("interp.loading.load.HAS_HOOKED_TRANSFORMER", False):
        return interp.load_model(folder, device=device, **options)


def hugging_face(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()


@torch.no_grad()
def hidden_states(hf, ids):
    """Shaped (layer, position, d_model), with the last layer taken before the final norm."""
    base, last = hf.base_model, []
    norm = next(getattr(base, name) for name in ("norm", "ln_f", "final_layer_norm") if hasattr(base, name))
    with norm.register_forward_pre_hook(lambda _, args: last.append(args[0])):
        states = hf(torch.tensor([ids]), output_hidden_states=True).hidden_states
    return torch.cat([*states[:-1], *last])


def relative_error(ours, theirs):
    """The worst over all vectors."""
    assert ours.shape == theirs.shape
    return float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max())
