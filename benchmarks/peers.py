"""Hugging Face, used as well as a researcher could use it."""

import torch
from timing import timed
from transformers import AutoModelForCausalLM


def hugging_face(name, like):
    """The same checkpoint, on the same device and in the same precision as our model."""
    return AutoModelForCausalLM.from_pretrained(name, dtype=like.cfg.dtype).to(like.cfg.device)


def hugging_face_states(hf):
    return lambda ids: hf.base_model(ids, output_hidden_states=True, use_cache=False).hidden_states


def last_states(model, texts, states_of):
    """Batches of prompts that are equally long, so none is padded, at the better of two batch sizes."""
    ids = model.tokenizer(texts).input_ids

    def run(chosen, size):
        found = {}
        for length in {len(ids[i]) for i in chosen}:
            alike = [i for i in chosen if len(ids[i]) == length]
            for batch in (alike[i : i + size] for i in range(0, len(alike), size)):
                states = states_of(torch.tensor([ids[i] for i in batch], device=model.cfg.device))
                found |= dict(zip(batch, torch.stack([s[:, -1] for s in states], dim=1).cpu(), strict=True))
        return torch.stack([found[i] for i in chosen], dim=1).float()

    sizes = (32, 128) if model.cfg.device == "cpu" else (250, 1000)
    best = min(sizes, key=lambda size: timed(lambda: run(range(min(len(ids), sizes[-1])), size))[1])
    return timed(lambda: run(range(len(ids)), best))


def relative(ours, theirs):
    """The last layer is left out, since Hugging Face's is normed."""
    return float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1))[:-1].max())
