"""The logit lens: what the model would say if it stopped at each layer."""

from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from interp.engine.logits import Readout
from interp.engine.model import Model
from interp.engine.runner import run_record
from interp.engine.sites import Layers, check_layers
from interp.engine.tokens import AnyPrompt, At, Format, encode, token_text
from interp.errors import as_list, check_count
from interp.results import intervals
from interp.results.charts import Bars, Curves, Heatmap
from interp.results.result import Result
from interp.tasks.arithmetic.problem import Problem


def logit_lens(
    model: Model, problems: Iterable[Problem], *, layers: Layers = None, norm: bool = True, **format: Unpack[Format]
) -> Result:
    """Where the true answer surfaces. Each layer goes through the model's final norm and unembedding.

    The table is for the answer's first token: the share of problems in which it is `top1`, the share in which
    this layer is the `first_top1`, its median `rank` and its mean `probability`. The `control` is how often
    another problem's answer would be top-1. `tables["tokens"]` has the same for every token of the answer,
    each with the true tokens before it fed in. `norm=False` is the addition paper's formula, with no norm.
    """
    encoded = encode(model, as_list("problems", problems, Problem), **format)
    chosen = tuple(sorted(check_layers(model, "resid_post", layers)))
    slots = [prompt.positions("answer") for prompt in encoded]
    golds = [[prompt.tokens[i + 1] for i in where] for prompt, where in zip(encoded, slots, strict=True)]

    def score(logits: Float[Tensor, "layer pos d_vocab"], p: int) -> Float[Tensor, "3 layer pos"]:
        gold = logits[:, range(len(golds[p])), golds[p]]
        token = logits.max(-1).indices
        rank = 1 + torch.count_nonzero(logits > gold[..., None], dim=-1)
        return torch.stack([token, rank, (gold - logits.logsumexp(-1)).exp()]).float()

    (scores,) = Readout(model, encoded, slots, layers=chosen, norm=norm).scores(score)
    rows, first = [], []
    for k in range(max(map(len, golds))):
        have = [p for p in range(len(encoded)) if k < len(golds[p])]
        token, rank, probability = torch.stack([scores[p][..., k] for p in have], dim=-1).cpu().numpy()
        found, never = _by_layer(chosen, np.array([golds[p][k] for p in have]), token, rank, probability)
        rows += [{"token": k + 1, **row} for row in found]
        if k == 0:
            bins = [{"first_layer": str(row["layer"]), **{c: row[c] for c in never}} for row in found]
            first = [*bins, {"first_layer": "never", **never}]
    tokens = pd.DataFrame(rows)
    labels = {
        "top1": "true token is top-1",
        "control": "another problem's answer",
        "first_layer": "first layer at which the true first token is top-1",
        "first_top1": "share of problems",
        "rank": "median rank of the true token",
        "probability": "mean probability of the true token",
    }
    each: dict[str, Any] = {"table": "tokens", "hue": ["token"], "labels": labels}
    charts = [
        Curves(y="top1", beside=["probability"], references=["control"], title="Logit lens", **each),
        Bars(name="first", table="first", x="first_layer", y="first_top1", title="Logit lens", labels=labels),
        Curves(name="rank", y="rank", log=True, title="Logit lens, with quartiles", **each),
    ]
    meta = run_record(model, encoded) | {"norm": norm, "n": len(encoded)}
    table = tokens[tokens.token == 1].drop(columns="token")
    return Result("lens", table, meta, {"tokens": tokens, "first": pd.DataFrame(first)}, charts)


def _by_layer(
    layers: Sequence[int], gold: NDArray[Any], token: NDArray[Any], rank: NDArray[Any], probability: NDArray[Any]
) -> tuple[list[dict[str, Any]], dict[str, float]]:
    """A row for each layer, and the columns for the problems whose gold token is never top-1."""
    top1 = token == gold
    first = np.where(top1.any(0), top1.argmax(0), -1)
    frequency = pd.Series(gold).value_counts()
    rows = []
    for i, layer in enumerate(layers):
        others = frequency.reindex(token[i].astype(int), fill_value=0).to_numpy() - top1[i]
        rows.append(
            {"layer": layer, "n": len(gold)}
            | intervals.rate("top1", top1[i])
            | {"control": others.mean() / (len(gold) - 1) if len(gold) > 1 else np.nan}
            | intervals.rate("first_top1", first == i, prefix="first_top1_")
            | dict(
                zip(
                    ("rank", "rank_low", "rank_high"),
                    np.quantile(rank[i].astype(float), [0.5, 0.25, 0.75]),
                    strict=True,
                )
            )
            | intervals.mean("probability", probability[i], prefix="probability_")
        )
    return rows, intervals.rate("first_top1", first == -1, prefix="first_top1_")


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
    """The lens's `k` likeliest next tokens at each layer, for one prompt and position."""
    check_count("k", k, model.cfg.d_vocab)
    encoded = encode(model, [prompt], **format)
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
