"""Write a random bfloat16 Llama checkpoint of a real model's shape, a layer at a time.

python benchmarks/random_checkpoint.py llama-3-8b FOLDER
"""

import json
import sys
from itertools import groupby
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import interp

_FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
SHAPES = {"llama-3-8b": (128256, 4096, 14336, 32, 32, 8), "smollm2-360m": (49152, 960, 2560, 32, 15, 5)}


def write(shape, folder):
    config = LlamaConfig(**dict(zip(_FIELDS.split(), SHAPES[shape], strict=True)), bos_token_id=0, eos_token_id=1)
    config.save_pretrained(folder)
    with torch.device("meta"):
        weights = LlamaForCausalLM(config).state_dict()
    files, device = {}, "cuda" if torch.cuda.is_available() else "cpu"
    for i, (_, names) in enumerate(groupby(weights, key=lambda name: name.split(".")[:3])):
        shard = {name: torch.empty(weights[name].shape, dtype=torch.bfloat16, device=device) for name in names}
        for tensor in shard.values():
            tensor.uniform_(-0.02, 0.02).add_(tensor.ndim == 1)
        save_file(shard, Path(folder) / f"model-{i}.safetensors")
        files |= dict.fromkeys(shard, f"model-{i}.safetensors")
    (Path(folder) / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))

    # A token for each digit and for each word of the prompts, much as the default model has.
    core, as_bytes = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), as_bytes])
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>"], initial_alphabet=as_bytes.alphabet(), show_progress=False
    )
    core.train_from_iterator([*interp.CONTEXTS.values(), "Calculate: 1+1 = 2"], trainer)
    PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>").save_pretrained(folder)


if __name__ == "__main__":
    write(*sys.argv[1:])
