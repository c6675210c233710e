"""Models whose states are written out as a function of the text so far, so that what can be read is known."""

import functools
import re

import numpy as np
import tiny
import torch
import xxhash
from transformer_lens import HookedTransformer, HookedTransformerConfig

import interp

WIDTH, DEPTH = 50, 8
SAY, END, SPACE = range(3)
"""The output reads these three coordinates: the number to write, or else the end of the text or a space."""


def scripted(script, kind="threes"):
    """`script(text, position)` gives the state at every layer, shaped (layer, WIDTH), or None for zeros."""
    tokenizer = tiny.tokenizer(kind)
    shape = {"n_layers": DEPTH, "d_model": WIDTH, "n_heads": 1, "d_head": 2, "n_ctx": 256, "attn_only": True}
    cfg = HookedTransformerConfig(**shape, d_vocab=len(tokenizer), normalization_type=None, device="cpu")
    model = HookedTransformer(cfg).requires_grad_(False)
    model.tokenizer = tokenizer
    model.W_U.zero_()
    model.b_U[:] = -1e7
    for n in range(10 if kind == "digits" else 1000):
        (token,) = tokenizer.encode(f" {n}" if kind == "spaced" else str(n))
        model.W_U[SAY, token], model.b_U[token] = 2 * n, -(n**2)
    model.W_U[END, tokenizer.eos_token_id] = model.W_U[SPACE, tokenizer.encode(" ")[0]] = 1e8
    texts = [tokenizer.decode([token], skip_special_tokens=True) for token in range(len(tokenizer))]
    states_of, now = functools.cache(script), {}

    def read_the_tokens(_, args):
        now["states"] = states = torch.zeros(DEPTH + 1, *args[0].shape, WIDTH)
        for row, tokens in enumerate(args[0].tolist()):
            text = ""
            for position, token in enumerate(tokens):
                text += texts[token]
                if (found := states_of(text, position)) is not None:
                    states[:, row, position] = torch.from_numpy(found)

    model.embed.register_forward_pre_hook(read_the_tokens)
    for layer, point in enumerate([model.blocks[0].hook_resid_pre, *(b.hook_resid_post for b in model.blocks)]):
        point.register_forward_hook(lambda *_, layer=layer: now["states"][layer])
    return model


def noise(*key):
    values = np.random.default_rng(xxhash.xxh32_intdigest(repr(key).encode())).standard_normal((DEPTH + 1, WIDTH))
    values[:, :3] = 0
    return values


def ending():
    states = np.zeros((DEPTH + 1, WIDTH))
    states[:, END] = 1
    return states


def on_a_line(n, blur, *key):
    """At a layer whose blur is 0 the orderliness is 1. It is about 0.5 at a blur of 1, and near chance at 100."""
    states = noise(n, *key) * np.array(blur)[:, None] * 0.5
    states[:, 3:5] = n, 1
    return states


SHARP, BLURRED = [0] * 9, [100] * 9


def number_model(alone=SHARP, later=None, after_words=None):
    """The blur of a number by layer: at the start, further on, and after any letter or sign."""

    def script(text, position):
        if match := re.search(r"\d+$", text):
            blur = later if later and position > 1 else alone
            return on_a_line(int(match[0]), after_words if after_words and text[: match.start()].strip() else blur)

    return scripted(script)


def predictor(predicting, control=BLURRED, *, space_first=False, right=True, after=""):
    """It writes the next number after `n + 1 =` and `n + 1 is equal to`, or after the space that follows."""

    def script(text, position):
        if not (match := re.fullmatch(after + r"(\d+) \+ 1( =| is equal to)?( ?)", text)):
            return ending()
        n, is_due = int(match[1]), bool(match[2]) and bool(match[3]) == space_first
        states = on_a_line(n, predicting if is_due else BLURRED if match[2] else control, text)
        states[:, SAY] = n + 1 if right else 7
        states[:, SPACE] = bool(match[2]) and not match[3] and space_first
        return states

    return scripted(script, "threes" if space_first else "spaced")


def adder(form=None, computation=None, digits=None, answer=7):
    """Each kind of signal is at the last prompt token from its layer on."""

    def script(text, position):
        if not (match := re.search(r"(\d+)([-+x])(\d+) = (\d*)$", text)):
            return None
        problem = interp.Problem(int(match[1]), int(match[3]), match[2])
        if not (unwritten := str(problem.answer)[len(match[4]) :]):
            return ending()
        states = 0.01 * noise(text)
        states[answer:, SAY] = int(unwritten[:3])
        if form:
            states[form:, 3 + ["a+b", "b+a", "a+a"].index(interp.structure(interp.Problem(problem.a, problem.b)))] = 1
        if computation and problem.op == "+":
            states[computation:, 6:9] += [problem.carry(place) for place in range(3)]
            if 500 <= problem.answer < 1000 and problem.digit("tens") == 0:
                states[computation:, 10 + problem.digit("ones")] = 1
        for place in range(3 if digits else 0):
            states[digits:, 20 + 10 * place + problem.digit(place)] = 1
        return states

    return scripted(script)
