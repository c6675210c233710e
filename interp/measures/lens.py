"""The logit lens: what the model would say if it stopped at each layer."""

from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import check_count
from interp.engine.checks.sites import check_layers
from interp.engine.logits import Readout
from interp.engine.runner import run_provenance
from interp.models.model import Model
from interp.models.sites import Layers
from interp.results import intervals
from interp.results.dependence import Dependence, binomial_interval, memberships
from interp.results.figures.charts import Bars, Chart, Curves, Heatmap
from interp.results.result import Result
from interp.tasks.prompts import AnyPrompt
from interp.tokenization.encoding import encode, n_logits
from interp.tokenization.positions import At, Format, require_answers, token_text


@checked
def logit_lens(
    model: Model, prompts: Iterable[AnyPrompt], *, layers: Layers = None, norm: bool = True, **format: Unpack[Format]
) -> Result:
    """Find the layer at which the true answer surfaces, by reading each through the final norm and the unembedding.

    The table is for the answer's first token, after any that is only a space: the share of prompts in which it is
    `top1`, the share in which this layer is the `first_top1`, its median `rank`, with the quartiles
    `rank_q1` and `rank_q3`, and its mean `probability`. The `control` is how often another prompt's answer would be
    top-1. `tables["tokens"]` has the same for every token of the answer, each with the true tokens before it fed in.

    Args:
        model: The model.
        prompts: Problems, or prompts that have answers.
        layers: One layer, several, or by default all.
        norm: Whether to apply the final norm. False is the addition paper's formula.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    encoded = encode(model, prompts, **format)
    require_answers(encoded, "the lens")
    chosen = tuple(sorted(check_layers(model, "resid_post", layers)))
    positions = [prompt.positions("answer") for prompt in encoded]
    true = [prompt.answer[-len(where) :] for prompt, where in zip(encoded, positions, strict=True)]
    readout = Readout(model, encoded, positions, layers=chosen, norm=norm)
    (ranked,) = readout.scores(lambda logits, p: _rank_true_tokens(logits, true[p]))

    rows = []
    for k in range(max(map(len, true))):
        long_enough = [p for p in range(len(encoded)) if k < len(true[p])]
        kth = torch.stack([ranked[p][..., k] for p in long_enough], dim=-1)
        groups = [encoded[p].source for p in long_enough]
        by_layer, never = _summarise(kth, np.array([true[p][k] for p in long_enough]), groups)
        rows += [{"token": k + 1, "layer": layer, **row} for layer, row in zip(chosen, by_layer, strict=True)]
        if k == 0:
            first = [{"first_layer": str(row["layer"]), **{column: row[column] for column in never}} for row in rows]
            first.append({"first_layer": "never", **never})
    tokens = pd.DataFrame(rows)
    table = tokens[tokens.token == 1].drop(columns="token")
    meta = run_provenance(model, encoded) | {"norm": norm, "n": len(encoded)}
    return Result("lens", table, meta, {"tokens": tokens, "first": pd.DataFrame(first)}, _charts())


def _rank_true_tokens(logits: Float[Tensor, "layer pos d_vocab"], true: Sequence[int]) -> Float[Tensor, "3 layer pos"]:
    """Stack the top token's id, the true token's rank, and the true token's probability."""
    own = torch.stack([logits[:, position, token] for position, token in enumerate(true)], dim=1)
    top = logits.max(-1).indices
    rank = 1 + torch.count_nonzero(logits > own[..., None], dim=-1)
    return torch.stack([top, rank, (own - logits.logsumexp(-1)).exp()]).float()


def _summarise(
    ranked: Float[Tensor, "3 layer prompt"], true: Int[np.ndarray, "prompt"], groups: Sequence[Any]
) -> tuple[list[dict[str, float]], dict[str, float]]:
    """A row for each layer, and the columns for the prompts whose true token is never top-1."""
    top, rank, probability = ranked.cpu().numpy()
    top1 = top == true
    first_top1 = np.where(top1.any(0), top1.argmax(0), -1)
    frequency = pd.Series(true).value_counts()
    dependence, rows = Dependence(memberships(len(true), groups, None)), []
    for i in range(len(top)):
        # For how many of the other prompts each top token would be right.
        others = frequency.reindex(top[i].astype(int), fill_value=0).to_numpy() - top1[i]
        median, first, third = np.quantile(rank[i].astype(float), [0.5, 0.25, 0.75])
        trials = dependence.effective_trials((rank[i] <= median).astype(float), np.ones(len(true)))
        below, above = binomial_interval(0.5, trials)  # the quantiles at which the true median could lie (Woodruff)
        low, high = np.quantile(rank[i], below, method="lower"), np.quantile(rank[i], above, method="higher")
        rows.append(
            {"n": len(true), "n_effective": dependence.effective_trials(top1[i].astype(float), np.ones(len(true)))}
            | intervals.rate("top1", top1[i], groups=groups)
            | {"control": others.mean() / (len(true) - 1) if len(true) > 1 else np.nan}
            | intervals.rate("first_top1", first_top1 == i, prefix="first_top1_", groups=groups)
            | {"rank": median, "rank_low": float(low), "rank_high": float(high), "rank_q1": first, "rank_q3": third}
            | intervals.rate("probability", probability[i].clip(0, 1), prefix="probability_", groups=groups)
        )
    return rows, intervals.rate("first_top1", first_top1 == -1, prefix="first_top1_", groups=groups)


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
        k: The number of tokens to list at each layer.
        at: The position to read. If it spans several tokens, the last is read.
        layers: One layer, several, or by default all.
        norm: Whether to apply the final norm. False is the addition paper's formula.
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
    return Result("top-tokens", table, run_provenance(model, encoded) | {"norm": norm, "at": at}, charts=[chart])
