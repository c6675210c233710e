"""`compare_models`: patch one model from another on the same prompts, to find where they differ in what matters."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import Any, Literal, NamedTuple, Unpack

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import InputError, check_choice
from interp.core.progress import each
from interp.engine.batching import memory_budget
from interp.engine.checks.sites import check_layers, check_site
from interp.engine.logits import Readout
from interp.engine.runner import Runner, run_provenance
from interp.models.fingerprints import weights_hash
from interp.models.hooks import Read
from interp.models.model import Model, check_model
from interp.models.sites import HEAD_SITES, Layers, Site, site_shape
from interp.patching import metrics
from interp.patching.edits.kinds import Edit, PerPrompt, Replace
from interp.patching.variants import measure_each
from interp.results import intervals
from interp.results.figures.charts import Chart, Curves, Heatmap
from interp.results.result import Result
from interp.tasks.prompts import AnyPrompt, name_of
from interp.tokenization.encoding import encode
from interp.tokenization.positions import At, Encoded, Format, require_answers

ComparisonMetric = Literal["logit-diff", "logprob", "kl"]

_PROMPTS_AT_ONCE = 32
_SIZES = "n_layers", "d_model", "n_heads", "d_head", "d_mlp", "d_vocab"
_LABELS = {
    "effect": "share of the gap closed",
    "switched": "share with the second model's token",
    "matched": "control: a random change as large",
    "matched_switched": "control: a random change as large",
    "other_prompt": "control: the change of another prompt",
}


class _Case(NamedTuple):
    """A prompt on which the two models are compared."""

    number: int
    """Its index among the prompts that were given."""
    prompt: Encoded
    reads: Sequence[int]
    """The positions whose logits are scored."""
    score: Callable[[Tensor], Tensor]
    start: float
    end: float
    """The score in the first model's own run, and in the second's."""
    second_tokens: list[int] | None
    """The second model's choices at `reads`, or None if they are the first model's too."""

    def outcome(self, logits: Float[Tensor, "slot d_vocab"]) -> Float[Tensor, "2"]:
        """The change in score, and whether the tokens chosen are now the second model's."""
        switched = math.nan if self.second_tokens is None else logits.argmax(-1).tolist() == self.second_tokens
        return torch.tensor([float(self.score(logits)) - self.start, switched], dtype=torch.float64)


@checked
def compare_models(
    base: Model,
    tuned: Model,
    prompts: Iterable[AnyPrompt],
    *,
    site: Site = "resid_post",
    layers: Layers = None,
    at: At = "all",
    metric: ComparisonMetric | Callable[[Tensor, Any], Tensor | float] = "logit-diff",
    seed: int = 0,
    **format: Unpack[Format],
) -> Result:
    """Run the first model with the second's activations on the same prompt, one layer or head at a time.

    The `effect` is the share of the gap between the two models that the patch closes: 0 is the first model's answer,
    and 1 the second's. In the residual stream a patch brings all that the second model has done up to that layer, so
    look for the layer at which the effect rises. At `attn_out`, `mlp_out` or `z` it brings one part's output, which
    that part computed from the second model's earlier layers. To ask what the second model needs, swap the two.

    Mere damage also moves a confident model about halfway. So read `switched` too: of the prompts on which the models
    choose different tokens, the share on which the patched model chooses the second's.

    There are two controls. `matched` makes a change as large in a random direction. `other_prompt` adds the models'
    difference on another of the prompts that has as many tokens. If that does as well as the patch, the difference is
    alike in all these prompts, as a constant offset would be.

    The models must come from one training run. Those trained apart share no basis, and the numbers then mean nothing.

    Args:
        base: The first model, which is run and patched.
        tuned: The second model, which gives the activations. It must have the same shape and tokenizer.
        prompts: Prompts, problems or texts. Any true answer is fed in after its prompt.
        site: Where in a block to patch. At a head site, each head is patched by itself. `z` comes before `W_O`, so it
            misses a change in that matrix, which `attn_out` shows.
        layers: One layer, several, or by default all.
        at: The positions, which are patched together.
        metric: The `logit-diff` between the two models' own tokens, at the first answer position where they differ.
            Prompts on which they agree are left out, and counted in `meta`. The other metrics keep every prompt: the
            true answer's `logprob`, the `kl` divergence from the second model, or your own `metric(logits, prompt)`
            as in `measure`.
        seed: Chooses the controls.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    _check_alike(base, tuned)
    encoded = encode(base, prompts, **format)
    _check_same_tokens(encoded, encode(tuned, [prompt.source for prompt in encoded], **format))
    name = "metric" if callable(metric) else check_choice("metric", metric, ComparisonMetric)
    site = check_site(tuned, check_site(base, site))
    chosen = check_layers(tuned, site, check_layers(base, site, layers, editing=True))
    if (shape := site_shape(base, site)) != site_shape(tuned, site):
        raise InputError(f"{site} is shaped {shape} in the first model, and {site_shape(tuned, site)} in the second.")
    cells = list(product(chosen, range(shape[0]) if site in HEAD_SITES else [None]))

    rows, lengths = [], [len(prompt.positions(at)) for prompt in encoded]
    others = _other_prompts(encoded, lengths, seed)
    kept = 5 * 4 * len(chosen) * max(lengths) * math.prod(shape)  # the bytes of activations that each prompt needs
    size = min(_PROMPTS_AT_ONCE, max(1, memory_budget(base) // kept))
    for first in each("patching prompts", range(0, len(encoded), size)):
        if cases := _cases(base, tuned, dict(enumerate(encoded[first : first + size], first)), metric):
            rows += _patched(base, tuned, cases, [others[case.number] for case in cases], site, cells, at, seed)
    if not rows:
        raise InputError(
            "the two models choose the same tokens on every prompt, so there is no difference in answers to locate. "
            "Use prompts on which they disagree, or metric='kl'."
        )
    by_prompt = pd.DataFrame(rows)
    keys = ["site", "layer", "head"] if site in HEAD_SITES else ["site", "layer"]
    used, given = by_prompt.drop_duplicates("prompt"), [prompt.source for prompt in encoded]
    gap = intervals.mean("gap", used.gap, groups=[given[i] for i in used.prompt])
    if abs(gap["gap"]) < 1e-5 or (name in ("logprob", "metric") and gap["low"] < 0 < gap["high"]):
        raise InputError(
            f"the two models' mean {name} differs by only {gap['gap']:.2g} ({gap['low']:.2g} to {gap['high']:.2g}), "
            "so a share of that would be noise. Use prompts on which one of them clearly does better."
        )

    table = pd.DataFrame(
        dict(zip(keys, key, strict=True)) | _effects(cell, given) for key, cell in by_prompt.groupby(keys, sort=False)
    )
    meta = run_provenance(base, encoded, written=[site]) | {"second_model": run_provenance(tuned, encoded, site)}
    meta |= {"metric": name, "at": at, "seeds": [seed], "n": len(used), "left_out": len(encoded) - len(used)}
    meta |= {"gap": gap["gap"], "all_weights": [weights_hash(base), weights_hash(tuned)]}  # `weights` hashes only a few
    return Result("compare-models", table, meta, {"prompts": by_prompt}, _charts(site, len(used)))


def _check_alike(base: Model, tuned: Model) -> None:
    for size in _SIZES:
        ours, theirs = (getattr(check_model(model).cfg, size) for model in (base, tuned))
        if ours != theirs:
            raise InputError(f"the models differ in shape: {size} is {ours} in the first and {theirs} in the second.")
    ours, theirs = ({} if model.tokenizer is None else model.tokenizer.get_vocab() for model in (base, tuned))
    if differing := sorted(token for token, _ in ours.items() ^ theirs.items()):
        raise InputError(
            f"the models' tokenizers differ: the token {differing[0]!r} has the id {ours.get(differing[0])} in the "
            f"first and {theirs.get(differing[0])} in the second."
        )


def _check_same_tokens(ours: Sequence[Encoded], theirs: Sequence[Encoded]) -> None:
    for prompt, other in zip(ours, theirs, strict=True):
        if prompt.tokens[: prompt.n_prompt] + prompt.answer != other.tokens[: other.n_prompt] + other.answer:
            raise InputError(
                f"the models' tokenizers give different tokens for {prompt}, which interp.tokens shows. If they differ "
                "only in BOS, set bos=. If in the chat template, write the turns into the prompts."
            )


def _cases(base: Model, tuned: Model, by_number: dict[int, Encoded], metric: Any) -> list[_Case]:
    """Run both models unedited, and fix how each prompt is scored."""
    prompts = list(by_number.values())
    if metric == "logprob":
        require_answers(prompts, "the metric logprob")
    slots = [prompt.answer_slots for prompt in prompts]
    by_model = [Readout(model, prompts, slots).scores(lambda own, _: own[0], on_cpu=True)[0] for model in (base, tuned)]
    cases = []
    for (i, prompt), ours, theirs in zip(by_number.items(), *by_model, strict=True):
        if scoring := _scoring(prompt, ours, theirs, metric):
            reads, score = scoring
            our_tokens, their_tokens = (logits[: len(reads)].argmax(-1).tolist() for logits in (ours, theirs))
            ends = float(score(ours)), float(score(theirs))
            cases.append(_Case(i, prompt, reads, score, *ends, None if our_tokens == their_tokens else their_tokens))
    return cases


def _scoring(
    prompt: Encoded, ours: Float[Tensor, "slot d_vocab"], theirs: Float[Tensor, "slot d_vocab"], metric: Any
) -> tuple[Sequence[int], Callable[[Tensor], Tensor]] | None:
    """The answer positions that are read, and the function of their logits. None if the prompt is left out."""
    if callable(metric):
        return prompt.answer_slots, lambda logits: metrics.one_number(metric(logits, prompt.source))
    if metric == "logprob":
        return prompt.answer_slots, lambda logits: metrics.logprob(logits, prompt.answer)
    if metric == "kl":
        return prompt.answer_slots, lambda logits: -metrics.kl_divergence(logits, theirs.to(logits))
    our_tokens, their_tokens = ours.argmax(-1).tolist(), theirs.argmax(-1).tolist()
    if (k := metrics.first_difference(our_tokens, their_tokens)) is None:
        return None
    return prompt.slots[: k + 1], lambda logits: logits[k, their_tokens[k]] - logits[k, our_tokens[k]]


def _patched(
    base: Model,
    tuned: Model,
    cases: list[_Case],
    others: list[Encoded],
    site: str,
    cells: list[tuple[int, Any]],
    at: At,
    seed: int,
) -> list[dict[str, Any]]:
    """A row for each layer or head and each prompt: the `gap` in score, and the `change` that each patch makes."""
    prompts, layers = [case.prompt for case in cases], tuple(dict.fromkeys(layer for layer, _ in cells))
    n, read = len(prompts), Read(site, layers, [prompt.positions(at) for prompt in (*prompts, *others)])
    ours, theirs = (_activations(model, [*prompts, *others], read) for model in (base, tuned))
    offset = [ours[p] + theirs[n + p] - ours[n + p] for p in range(n)]
    positions, theirs = read.positions[:n], theirs[:n]

    variants: list[list[Edit]] = []
    for layer, head in cells:
        where: dict[str, Any] = {"site": site, "layers": layer, "heads": head, "at": PerPrompt(positions)}
        patch, shift = (Replace(**where, values=[own[layers.index(layer)] for own in one]) for one in (theirs, offset))
        variants += [[patch], [patch.matched(seed)], [shift]]
    reads = [case.reads for case in cases]
    scores, sizes = measure_each(base, prompts, variants, reads, lambda logits, p: cases[p].outcome(logits))

    rows = []
    for (c, (layer, head)), (p, case) in product(enumerate(cells), enumerate(cases)):
        (change, switched), (matched, matched_switched), (shifted, _) = (
            scores[3 * c + i][p].tolist() for i in range(3)
        )
        row = {"site": site, "layer": layer} | ({} if head is None else {"head": head})
        row |= {"prompt": case.number, "text": name_of(case.prompt.source), "gap": case.end - case.start}
        row |= {"change": change, "matched": matched, "other_prompt": math.nan if others[p] is case.prompt else shifted}
        rows.append(row | {"switched": switched, "matched_switched": matched_switched, "patch_size": sizes[3 * c, p]})
    return rows


def _activations(model: Model, prompts: Sequence[Encoded], read: Read) -> list[Float[Tensor, "layer position *shape"]]:
    found = {p: acts.float().clone() for _, p, acts in Runner(model, prompts, read).run(on_cpu=True)}
    return [found[p] for p in range(len(prompts))]


def _other_prompts(prompts: Sequence[Encoded], lengths: Sequence[int], seed: int) -> list[Encoded]:
    """For each prompt, a random other one with as many positions, or else the prompt itself."""
    by_length: dict[int, dict[AnyPrompt, Encoded]] = defaultdict(dict)
    for prompt, length in zip(prompts, lengths, strict=True):
        by_length[length][prompt.source] = prompt
    other_of: dict[AnyPrompt, Encoded] = {}
    for alike in by_length.values():
        ring = random.Random(seed).sample(sorted(alike, key=repr), len(alike))
        other_of |= {source: alike[ring[i - 1]] for i, source in enumerate(ring) if len(ring) > 1}
    return [other_of.get(prompt.source, prompt) for prompt in prompts]


def _effects(cell: pd.DataFrame, given: Sequence[AnyPrompt]) -> dict[str, Any]:
    """Each patch's total change as a share of the total gap, which no prompt with a tiny gap can sway."""
    row: dict[str, Any] = {"n": len(cell)}
    for name, column in {"effect": "change", "matched": "matched", "other_prompt": "other_prompt"}.items():
        known, prefix = cell.dropna(subset=column), "" if name == "effect" else f"{name}_"
        row |= intervals.ratio(name, known[column], known.gap, prefix=prefix, groups=[given[i] for i in known.prompt])
    row["n_other_prompt"] = cell.other_prompt.count()
    for name in ("switched", "matched_switched"):
        row |= intervals.rate(name, cell[name], prefix=f"{name}_", groups=[given[i] for i in cell.prompt])
    return row | {"patch_size": cell.patch_size.mean()}


def _charts(site: str, n: int) -> list[Chart]:
    shared: dict[str, Any] = {"title": f"Patching {site} from the second model, on {n} prompts", "labels": _LABELS}
    if site in HEAD_SITES:
        return [
            Heatmap(y="head", value="effect", **shared),
            Heatmap(name="switched", y="head", value="switched", **shared),
        ]
    return [
        Curves(y="effect", references=["matched", "other_prompt"], limits=None, **shared),
        Curves(name="switched", y="switched", references=["matched_switched"], **shared),
    ]
