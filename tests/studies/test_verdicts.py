"""Verdicts on models that have learned nothing, on results of an earlier release, and in `verdicts.csv`."""

import shutil
from dataclasses import replace

import judging
import pandas as pd
import pytest
import tiny
import torch
from paths import DATA
from planted import EVEN_PROBLEMS, TEMPLATE, Planted
from transformer_lens import HookedTransformer, HookedTransformerConfig

import interp
from interp import Result, Settings
from interp.studies.catalogue import STUDIES
from interp.studies.sharing import SharedWork

OWN = Settings(problems=EVEN_PROBLEMS, template=TEMPLATE, pairs=24, probe_seeds=1)


def random_model(kind, width, seed, depth=4):
    tokenizer = tiny.tokenizer(kind)
    shape = {"n_layers": depth, "d_model": width, "n_heads": 4, "d_head": width // 4, "n_ctx": 200}
    rotary = {"positional_embedding_type": "rotary", "normalization_type": "RMS", "act_fn": "silu"}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = HookedTransformer(HookedTransformerConfig(**shape, **rotary, d_vocab=len(tokenizer), device="cpu"))
    model.tokenizer = tokenizer
    return model


def run_all(model, settings):
    done = {}
    with SharedWork(model, settings, results=done).in_use():
        for study in STUDIES:
            done[study] = interp.run_study(study, model, settings)
    return done


@pytest.mark.parametrize(
    ("kind", "width", "seed", "n"),
    [("digits", 64, 1, None), ("digits", 192, 2, 200), ("threes", 64, 3, 200)],
)
@pytest.mark.slow
def test_random_weights_earn_no_holds(kind, width, seed, n):
    settings = Settings(n=n, probe_seeds=1, projection="pca", contexts=["It costs [%d]", "1 + [%d]"])
    results = run_all(random_model(kind, width, seed), settings)
    for name, result in results.items():  # the rules must do without the model's not adding
        results[name] = replace(result, meta={key: value for key, value in result.meta.items() if key != "caveat"})
    outcomes = {claim: outcome for result in results.values() for claim, outcome in judging.outcomes(result).items()}
    assert set(outcomes) == set(judging.CLAIMS_BY_NAME) and "holds" not in outcomes.values(), outcomes
    if kind == "digits":  # by chance alone as the yardstick, it would have passed
        table = results["orderliness"].table
        assert table.orderliness.max() > (table.chance + 5 * (table.chance_high - table.chance)).max()


@pytest.mark.usefixtures("blank_figures")
def test_verdicts_csv_has_every_claim_for_every_model(tmp_path, load):
    interp.run(
        ["accuracy"], [Planted("digits").model, load("qwen3")], replace(OWN, problems=EVEN_PROBLEMS[:40]), out=tmp_path
    )
    interp.run(["heads"], [Planted("digits").model], OWN, out=tmp_path)
    table = pd.read_csv(tmp_path / "verdicts.csv")
    assert list(table.columns) == ["model", "study", "claim", "verdict", "numbers"]
    assert (
        table.groupby("model").claim.apply(list).tolist()
        == [[claim.text for claim in judging.CLAIMS_BY_NAME.values()]] * 2
    )
    assert table.numbers[table.verdict == "not run"].isna().all()
    judged = table[table.verdict != "not run"].set_index(["model", "study"])
    assert judged.verdict["digits"].to_dict() == {"accuracy": "cannot tell", "heads": "holds"} and len(judged) == 3
    assert "layer 1, head 1" in judged.numbers["digits", "heads"]
    assert (tmp_path / "report.html").read_text().count(">not run<") == 1  # heads, on the model that lacks it


def test_a_users_result_named_verdicts_is_not_overwritten(tmp_path):
    Result("verdicts", pd.DataFrame({"mine": [1]})).save(tmp_path)
    with pytest.warns(interp.InterpWarning, match="a result of yours"):
        interp.write_report(tmp_path)
    assert Result.load(tmp_path / "verdicts.json").table.mine.tolist() == [1]


@pytest.mark.usefixtures("blank_figures")
def test_results_of_the_first_release_are_shown_but_not_judged(tmp_path):
    """These files stand for what users have stored. Never write them again."""
    shutil.copytree(DATA / "studies-0.1.0", tmp_path / "digits")
    page = interp.write_report(tmp_path).read_text()
    assert "Swapping the ones carry" in page and 'download="carry-swap.pairs.csv"' in page
    table = pd.read_csv(tmp_path / "verdicts.csv").query("verdict != 'not run'").set_index("study")
    assert set(table.index) == {"carry", "lens", "carry-swap"} and set(table.verdict) == {"cannot tell"}
    assert all("another release" in numbers for numbers in table.numbers) and ">Yes<" not in page


def test_a_trial_refutes_no_claim(swapped):
    sources = swapped.tables["sources"].assign(counterfactual=0.0, low=0.0, high=0.2)
    for pairs, expected in ((24, "does not hold"), (23, "cannot tell")):
        meta = {**swapped.meta, "settings": {**swapped.meta["settings"], "pairs": pairs}}
        idle = replace(swapped, tables={**swapped.tables, "sources": sources}, meta=meta)
        assert judging.verdict("carry_is_used", idle).outcome == expected


def test_an_earlier_releases_result_is_compared_with_todays(swapped):
    earlier = Result.load(DATA / "studies-0.1.0" / "carry-swap.json")
    compared = interp.compare([replace(swapped, meta={**swapped.meta, "model": "new"}), earlier])
    assert all(ax.get_title().startswith("ones carry") for ax in compared.plot().axes)


@pytest.fixture(scope="module")
def swapped(result_of):
    return result_of("carry-swap", "narrow adder")


NONE = {"counterfactual": 0.1, "low": 0.05, "high": 0.2}


@pytest.mark.parametrize(
    ("table", "rows", "values", "verdict"),
    [
        ("sources", "n > 0", {}, "holds"),
        ("sources", "sources == 'solved'", NONE, "does not hold"),
        ("sources", "sources == 'unfiltered'", NONE, "does not hold"),
        ("sources", "n > 0", {"counterfactual": 0.5, "low": 0.4, "high": 0.6}, "cannot tell"),
        ("sources", "n > 0", {"matched": 1.0, "matched_high": 1.0}, "cannot tell"),
        ("sources", "n > 0", {"kept_low": 0.2, "kept_high": 0.4}, "does not hold"),
        ("decoys", "n > 0", {"follows_rival_high": 1.0}, "cannot tell"),
        (
            "decoys",
            "n > 0",
            {"follows_feature_low": 0.0, "follows_feature_high": 0.1, "follows_rival_low": 0.9},
            "does not hold",
        ),
        ("decoys", "n > 0", {"solved_low": 0.0, "solved_high": 0.2}, "does not hold"),
        ("decoys", "n > 0", {"n": 3}, "cannot tell"),
        ("whole-answer", "n > 0", {"others_kept_low": 0.1, "others_kept_high": 0.3}, "cannot tell"),
    ],
)
def test_each_part_of_the_rule_for_use_can_fail_alone(swapped, table, rows, values, verdict):
    changed = swapped.tables[table].copy()
    for column, value in values.items():
        changed.loc[changed.eval(rows), column] = value
    assert judging.verdict("carry_is_used", replace(swapped, tables={**swapped.tables, table: changed}))[0] == verdict
    untested = replace(swapped, meta={**swapped.meta, "untested_places": ["tens"]})
    assert judging.verdict("carry_is_used", untested)[0] == "cannot tell"
