"""The logit lens: what the model would say if it stopped at each layer."""

from collections.abc import Iterable
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch

from interp.core.arguments import checked
from interp.core.errors import check_count
from interp.engine.checks.site_checks import check_layers
from interp.engine.logits import Readout
from interp.engine.runner import run_record
from interp.measures.ranks import rank_true_tokens, summarise
from interp.models.model import Model
from interp.models.sites import Layers
from interp.results.figures.charts import Bars, Chart, Curves, Heatmap
from interp.results.result import Result
from interp.tasks.prompts import AnyPrompt
from interp.tokenization.encoding import encode, n_logits
from interp.tokenization.positions import At, Format, require_answers, token_text


@checked
def logit_lens(
    model: Model, problems: Iterable[AnyPrompt], *, layers: Layers = None, norm: bool = True, **format: Unpack[Format]
) -> Result:
    """Where the true answer surfaces. Each layer goes through the model's final norm and unembedding.

    The table is for the answer's first token, after any that is only a space: the share of prompts in which it is
    `top1`, the share in which this layer is the `first_top1`, its median `rank`, with the quartiles
    `rank_q1` and `rank_q3`, and its mean `probability`. The `control` is how often another prompt's answer would be
    top-1. `tables["tokens"]` has the same for every token of the answer, each with the true tokens before it fed in.

    Args:
        model: The model.
        problems: Problems, or prompts that have answers.
        layers: One layer, several, or by default all.
        norm: False is the addition paper's formula, with no final norm.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    encoded = encode(model, problems, **format)
    require_answers(encoded, "the lens")
    chosen = tuple(sorted(check_layers(model, "resid_post", layers)))
    slots = [prompt.positions("answer") for prompt in encoded]
    true = [prompt.answer[-len(where) :] for prompt, where in zip(encoded, slots, strict=True)]
    readout = Readout(model, encoded, slots, layers=chosen, norm=norm)
    (ranked,) = readout.scores(lambda logits, p: rank_true_tokens(logits, true[p]))

    rows, first = [], []
    for k in range(max(map(len, true))):
        long_enough = [p for p in range(len(encoded)) if k < len(true[p])]
        kth = torch.stack([ranked[p][..., k] for p in long_enough], dim=-1)
        prompts = [encoded[p].source for p in long_enough]
        by_layer, never = summarise(kth, np.array([true[p][k] for p in long_enough]), prompts)
        for layer, row in zip(chosen, by_layer, strict=True):
            rows.append({"token": k + 1, "layer": layer, **row})
            if k == 0:
                first.append({"first_layer": str(layer), **{column: row[column] for column in never}})
        if k == 0:
            first.append({"first_layer": "never", **never})
    tokens = pd.DataFrame(rows)
    table = tokens[tokens.token == 1].drop(columns="token")
    meta = run_record(model, encoded) | {"norm": norm, "n": len(encoded)}
    return Result("lens", table, meta, {"tokens": tokens, "first": pd.DataFrame(first)}, _charts())


def _charts() -> list[Chart]:
    labels = {
        "top1": "true token is top-1",
        "control": "another problem's answer",
        "first_layer": "first layer at which the true first token is top-1",
        "first_top1": "share of problems",
        "rank": "median rank of the true token",
        "probability": "mean probability of the true token",
    }
    each: dict[str, Any] = {"table": "tokens", "hue": ["token"], "labels": labels}
    return [
        Curves(y="top1", beside=["probability"], references=["control"], title="Logit lens", **each),
        Bars(name="first", table="first", x="first_layer", y="first_top1", title="Logit lens", labels=labels),
        Curves(name="rank", y="rank", log=True, title="Logit lens", **each),
    ]


@checked
def top_tokens(
    model: Model,
    prompt: AnyPrompt,
    *,
    k: int = 5,
    at: At = "last",
    layers: Layers = None,
    norm: bool = True,
    **format: Unpack[Format],
) -> Result:
    """The lens's likeliest next tokens at each layer, for one prompt and position.

    Args:
        model: The model.
        prompt: A prompt, a problem or text.
        k: How many tokens.
        at: The position. Of several tokens, the last is read.
        layers: One layer, several, or by default all.
        norm: False is the addition paper's formula, with no final norm.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    encoded = encode(model, [prompt], **format)
    check_count("k", k, n_logits(model))
    chosen = check_layers(model, "resid_post", layers)
    readout = Readout(model, encoded, [encoded[0].positions(at)[-1:]], layers=chosen, norm=norm)
    ((probabilities,),) = readout.scores(lambda logits, _: logits[:, 0].softmax(-1))
    values, ids = (part.tolist() for part in probabilities.topk(k))
    table = pd.DataFrame(
        {
            "layer": layer,
            "rank": j + 1,
            "id": ids[i][j],
            "token": token_text(model.tokenizer, ids[i][j]),
            "probability": values[i][j],
        }
        for i, layer in enumerate(chosen)
        for j in range(k)
    )
    chart = Heatmap(x="rank", y="layer", value="probability", text="token", title=f"The lens on {encoded[0]}")
    return Result("top-tokens", table, run_record(model, encoded) | {"norm": norm, "at": at}, charts=[chart])
