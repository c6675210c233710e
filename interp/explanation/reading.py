"""What can be read from one run, with no edit: the lens, the direct effects, and where heads look."""

from collections.abc import Sequence

import pandas as pd
import torch
from torch import Tensor

from interp.engine.capture import capture
from interp.engine.direct_effects import direct_effects
from interp.engine.logits import Readout
from interp.explanation.feeding import HERE
from interp.explanation.focus import Focus, answer_logits
from interp.patching.circuits.components import Component, component_table
from interp.patching.circuits.logit_attribution import by_component, check_sum


def token_table(focus: Focus) -> pd.DataFrame:
    """The prompt's tokens, and then the written ones, with their probabilities."""
    probabilities = answer_logits(focus.model, focus.prompt, focus.written).softmax(-1)
    rows = [{"part": "prompt", "id": token} for token in focus.prompt.tokens[: focus.prompt.n_prompt]]
    rows += [
        {"part": "written", "id": token, "probability": float(probabilities[k, token])}
        for k, token in enumerate(focus.written)
    ]
    table = pd.DataFrame(rows)
    return table.assign(token=[focus.text(token) for token in table.id])


def lens_table(focus: Focus) -> pd.DataFrame:
    """For each token of the answer and each layer, the lens's `top` token, and the answer token's rank and probability.

    The rows of the explained token also have the rival's rank, and the logit difference.
    """
    layers, encoded, rows = range(focus.model.cfg.n_layers + 1), focus.encoded, []
    for k, token in enumerate(focus.answer):
        readout = Readout(focus.model, [encoded], [[encoded.answer_slots[k]]], layers=tuple(layers))
        ((logits,),) = readout.scores(lambda logits, _: logits[:, 0], on_cpu=True)
        for layer, own in zip(layers, logits, strict=True):
            probabilities, top = own.softmax(-1), int(own.argmax())
            row = {"token": k + 1, "text": focus.text(token), "layer": layer, "top": focus.text(top), "top_id": top}
            row |= {"top_probability": float(probabilities[top]), "probability": float(probabilities[token])}
            row["rank"] = 1 + int((own > own[token]).sum())
            if k == focus.index:
                row["rival_rank"] = 1 + int((own > own[focus.rival]).sum())
                row["logit_diff"] = float(own[token] - own[focus.rival])
            rows.append(row)
    table = pd.DataFrame(rows)
    return table.assign(name=[f"token {row.token}: {row.text}" for row in table.itertuples()])


def deciding_layer(focus: Focus, lens: pd.DataFrame) -> int | None:
    """The first layer from which the explained token stays ahead of its rival, once either has been the lens's top.

    Before that, their order is that of two tokens which the lens does not propose.
    """
    rows = lens[lens.token == focus.index + 1].set_index("layer")
    has_surfaced = rows.top_id.isin([focus.token, focus.rival]).cummax()
    stays_ahead = (rows.logit_diff > 0)[::-1].cummin()[::-1]
    return next(iter(rows.index[has_surfaced & stays_ahead].tolist()), None)


def direct_effect_table(focus: Focus, logit_diff: float) -> pd.DataFrame:
    """What the embedding, each head and each MLP add to the logit difference. Biases that add nothing have no row."""
    model, tokens = focus.model, torch.tensor([[focus.rival, focus.token]])
    effects = direct_effects(model, [focus.encoded], [focus.position], tokens)
    added: dict[Component, Tensor] = by_component(effects)
    added[Component(model.cfg.n_layers, "output bias")] = effects.output_bias
    check_sum(model, torch.stack(list(added.values())), torch.tensor([logit_diff]))
    kept = {part: float(effect) for part, effect in added.items() if effect or "bias" not in part.kind}
    return component_table((part, {"effect": effect}) for part, effect in kept.items())


def attention_table(focus: Focus, heads: Sequence[Component]) -> pd.DataFrame:
    """The share of each head's attention that goes from the explained position to each token."""
    patterns = capture(focus.model, [focus.subject], at=HERE, site="pattern", layers={head.layer for head in heads})
    return component_table(
        (head, {"position": i, "token": focus.text(token), "attention": float(shares[i])})
        for head in heads
        for shares in [patterns.layer(head.layer)[0, head.head]]
        for i, token in enumerate(focus.encoded.tokens[: focus.position + 1])
    )
