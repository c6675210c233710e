"""The papers' claims and the causal questions, each with the rule that judges it from a saved result.

A threshold is met if the 95% interval lies above it, and missed if it lies below. The thresholds come from
what the papers report, or are a plain majority.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from interp.results.result import Result

HOLDS, FAILS, UNSURE = "holds", "does not hold", "cannot tell"
Verdict = tuple[str, str]
"""One of the three above, and the numbers behind it."""


@dataclass(frozen=True)
class Claim:
    topic: str
    study: str
    text: str
    rule: str
    judge: Callable[[Result], Verdict]
    of_shape: bool

    def verdict(self, results: Mapping[str, Result]) -> Verdict:
        result = results.get(self.study)
        if result is None or "settings" not in result.meta:  # a library result may bear a study's name
            return UNSURE, f"{self.study} was not run"
        if result.table.empty:
            return UNSURE, result.meta.get("skipped", "nothing was measured")
        layers = result.meta["settings"]["layers"]
        if not layers or len(layers) > result.meta["n_layers"] or self.study == "accuracy":
            return self.judge(result)
        # What holds at some layer still holds. The shape of a curve, or a failure, needs every layer.
        verdict, numbers = (UNSURE, "") if self.of_shape else self.judge(result)
        return HOLDS if verdict == HOLDS else UNSURE, "; ".join(filter(None, (numbers, "only some layers were run")))


CLAIMS: list[Claim] = []
_LINE, _ADDITION, _CAUSAL = "Number line (Liu et al.)", "Four movements (Yan)", "Causal questions"


def _claim(
    topic: str, study: str, text: str, rule: str, of_shape: bool = False
) -> Callable[[Callable[[Result], Verdict]], None]:
    return lambda judge: CLAIMS.append(Claim(topic, study, text, rule, judge, of_shape))


def _whether(true: object) -> str:
    return HOLDS if true else FAILS


def _above(low: float, high: float, threshold: float) -> str:
    return HOLDS if low >= threshold else FAILS if high < threshold else UNSURE


def _every(verdicts: Iterable[Verdict]) -> Verdict:
    listed = list(verdicts) or [(UNSURE, "nothing was measured")]
    worst = next(word for word in (FAILS, UNSURE, HOLDS) if any(verdict == word for verdict, _ in listed))
    return worst, "; ".join(numbers for _, numbers in listed)


def _peaks(table: pd.DataFrame, by: str, threshold: float | str, column: str = "accuracy", prefix: str = "") -> Verdict:
    """Whether every curve's best layer reaches a threshold, which may be another column."""
    verdicts = []
    for name, rows in table.groupby(by, sort=False):
        row = rows.iloc[rows[column].argmax()]
        bar = row[threshold] if isinstance(threshold, str) else threshold
        against = f" against {bar:.2f}" if isinstance(threshold, str) else ""
        numbers = f"{name}: {row[column]:.2f}{against} at layer {row.layer}"
        verdicts.append((_above(row[f"{prefix}low"], row[f"{prefix}high"], bar), numbers))
    return _every(verdicts)


def _own_bos(table: pd.DataFrame) -> pd.DataFrame:
    """The papers fed what each checkpoint's tokenizer gives, and the studies list that first."""
    return table[table.bos == table.bos.iloc[0]]


def _shape(result: Result) -> Any:
    return result.tables["shapes"].iloc[0]


@_claim(
    _LINE,
    "orderliness",
    "Numbers are ordered well beyond chance.",
    "The peak (last token, Euclidean) is 5 deviations above chance.",
)
def _(result: Result) -> Verdict:
    top, row = _shape(result).orderliness, result.table.iloc[0]
    bar = row.chance + 5 * (row.chance_high - row.chance)  # out of reach for a very short list
    return _whether(top > bar) if bar < 1 else UNSURE, f"{top:.2f} against {row.chance:.2f}"


@_claim(
    _LINE,
    "orderliness",
    "A shallow layer holds a clear number line.",
    "The peak is 0.69 or more, the paper's lowest, and in the first quarter of the layers.",
    of_shape=True,
)
def _(result: Result) -> Verdict:
    row, depth = _shape(result), result.meta["n_layers"]
    return _whether(
        row.orderliness >= 0.69 and row.peak <= depth / 4
    ), f"{row.orderliness:.2f} at layer {row.peak} of {depth}"


@_claim(
    _LINE,
    "orderliness",
    "Orderliness declines in two phases.",
    "After the peak it rises by 0.08 or more, then falls by as much.",
    of_shape=True,
)
def _(result: Result) -> Verdict:
    row = _shape(result)
    return (
        (FAILS, "no rebound")
        if pd.isna(row.valley)
        else (HOLDS, f"valley at layer {row.valley}, rebound at {row.rebound}")
    )


@_claim(_LINE, "number-line", "The order survives projection to a plane.", "Orderliness changes by less than 0.02.")
def _(result: Result) -> Verdict:
    row = result.table.iloc[0]
    return _whether(row.faithful), f"{row.change:+.3f} under {row.method}"


@_claim(
    _LINE,
    "context",
    "Context lowers orderliness in the middle layers.",
    "Over the paper's depths, 5/32 to 20/32, every context is below none. It fails if their mean is not.",
    of_shape=True,
)
def _(result: Result) -> Verdict:
    rows, depth = _own_bos(result.table), result.meta["n_layers"]
    means = rows[rows.layer.between(depth * 5 / 32, depth * 20 / 32)].groupby("context", sort=False).orderliness.mean()
    if means.empty:
        return UNSURE, "no middle layer was measured"
    bare, framed = means.iloc[0], means.iloc[1:]
    verdict = HOLDS if framed.max() < bare else FAILS if framed.mean() >= bare else UNSURE
    return verdict, f"{framed.mean():.2f} against {bare:.2f}; {(framed < bare).sum()} of {len(framed)} lower"


@_claim(
    _LINE,
    "next-token",
    "Late layers order states by the next token.",
    "Both prompts that predict a number have a late rise, and the control has none.",
    of_shape=True,
)
def _(result: Result) -> Verdict:
    rows = _own_bos(result.tables["rises"]).query("role != 'bare'")
    numbers = "; ".join(
        f"{row.prompt}: {'none' if pd.isna(row.rise) else f'layer {row.rise}'}" for row in rows.itertuples()
    )
    return _whether((rows.rise.notna() == (rows.role == "predicts")).all()), numbers


@_claim(_ADDITION, "accuracy", "The model can add three-digit numbers.", "Whole-answer accuracy is above 0.5.")
def _(result: Result) -> Verdict:
    return _every(
        (_above(r.low, r.high, 0.5), f"{r.accuracy:.2f}")
        for r in result.table.query("digits == 3 and op == '+'").itertuples()
    )


@_claim(
    _ADDITION,
    "structure",
    "The form of a sum can be read, at any length.",
    "Balanced accuracy reaches 0.8 on every test set.",
)
def _(result: Result) -> Verdict:
    return _peaks(result.table, "test", 0.8, "balanced", "balanced_")


@_claim(
    _ADDITION, "sums", "The exact sum can be read before the answer starts.", "Accuracy reaches 0.9 in every range."
)
def _(result: Result) -> Verdict:
    return _peaks(result.table, "sums", 0.9)


@_claim(_ADDITION, "carry", "Every carry can be read.", "Accuracy reaches 0.9 at every place.")
def _(result: Result) -> Verdict:
    return _peaks(result.table, "place", 0.9)


@_claim(
    _ADDITION,
    "carry",
    "Carries read better from the model than from the operands' digits.",
    "Accuracy passes that of the probe on operand digits at every place.",
)
def _(result: Result) -> Verdict:
    return _peaks(result.table, "place", "operands")


@_claim(
    _ADDITION,
    "digits",
    "Every digit of the sum can be read before the answer starts.",
    "Accuracy at the last prompt token reaches 0.9 at every place.",
)
def _(result: Result) -> Verdict:
    return _peaks(result.table[result.table["at"] == "prompt"], "place", 0.9)


@_claim(
    _ADDITION,
    "transfer",
    "The digit probe carries over to other operations.",
    "Accuracy reaches 0.6, the paper's lowest, on subtraction and on multiplication.",
)
def _(result: Result) -> Verdict:
    return _peaks(result.table.query("operation != 'addition'"), "operation", 0.6)


@_claim(
    _ADDITION,
    "lens",
    "The answer surfaces only in the last layers.",
    "It is top-1 for most problems at some layer, and for most at none before the paper's depth of 23/32.",
    of_shape=True,
)
def _(result: Result) -> Verdict:
    table = result.table
    early = table[table.layer < result.meta["n_layers"] * 23 / 32]
    verdicts = [(_above(table.low.max(), table.high.max(), 0.5), f"best {table.top1.max():.2f}")]
    return _every(
        [*verdicts, (_above(1 - early.high.max(), 1 - early.low.max(), 0.5), f"earlier at most {early.top1.max():.2f}")]
    )


@_claim(
    _ADDITION,
    "stages",
    "Structure, computation, digits and output come in that order.",
    "Every onset's interval ends before those of later movements begin. It fails if any two are clearly reversed.",
    of_shape=True,
)
def _(result: Result) -> Verdict:
    return result.meta["order"], result.meta["order_reason"]


def _used(result: Result) -> Verdict:
    verdicts = []
    for row in result.table[result.table.best].itertuples():
        random = result.table.query("place == @row.place and layer == @row.layer and direction == 'random'").iloc[0]
        parts = (
            _above(row.low, row.high, 0.5),
            _above(row.kept_low, row.kept_high, 0.5),
            _above(row.low, row.high, random.high),
        )
        numbers = f"{row.place}: {row.counterfactual:.2f} at layer {row.layer}"
        numbers += f" (kept {row.kept:.2f}, random {random.counterfactual:.2f})"
        verdicts.append((_every((part, "") for part in parts)[0], numbers))
    return _every(verdicts)


_USED = (
    "Along the direction chosen on other pairs, most answers become the counterfactual, more than at random, "
    "and most control pairs are kept."
)
_claim(_CAUSAL, "carry-swap", "The model uses the carry.", _USED)(_used)


@_claim(
    _CAUSAL,
    "carry-swap",
    "It uses the direction that the probe reads.",
    "At some layer, a swap along the probe's weights moves most answers.",
)
def _(result: Result) -> Verdict:
    return _peaks(result.table.query("direction == 'probe'"), "place", 0.5, "counterfactual")


@_claim(
    _CAUSAL,
    "carry-swap",
    "It uses the carry as soon as that can be read.",
    "At the first layer where the probe is halfway from the majority rate to 1, "
    "a swap along the mean difference moves most answers.",
    of_shape=True,
)
def _(result: Result) -> Verdict:
    verdicts = []
    for place, rows in result.tables["readable-versus-used"].groupby("place", sort=False):
        first = rows.layer[rows.rate >= (1 + rows.majority) / 2].min()  # only the probe's rows have a majority
        for row in result.table[(result.table.place == place) & (result.table.layer == first)].itertuples():
            if row.direction == "mean-diff":
                verdicts.append((_above(row.low, row.high, 0.5), f"{place}: {row.counterfactual:.2f} at layer {first}"))
    return _every(verdicts)


_claim(_CAUSAL, "digit-swap", "It uses a subspace for each digit.", _USED)(_used)


@_claim(
    _CAUSAL,
    "ablation",
    "It needs the carry direction.",
    "At its worst layer, accuracy on carry problems is below that for a random direction.",
)
def _(result: Result) -> Verdict:
    verdicts = []
    table = result.table[result.table.removed.str.endswith("carry") & (result.table.group == "carry")]
    for name, rows in table.groupby("removed", sort=False):
        worst = rows[rows.direction != "random"].nsmallest(1, "accuracy").iloc[0]
        random = rows[(rows.direction == "random") & (rows.layer == worst.layer)].iloc[0]
        verdict = HOLDS if worst.high < random.low else FAILS if worst.accuracy >= random.accuracy else UNSURE
        verdicts.append((verdict, f"{name}: {worst.accuracy:.2f} against {random.accuracy:.2f} at layer {worst.layer}"))
    return _every(verdicts)


@_claim(_CAUSAL, "heads", "One head brings most of each carry.", "Patching it alone has an effect above 0.5.")
def _(result: Result) -> Verdict:
    return _peaks(result.table, "place", 0.5, "effect")
