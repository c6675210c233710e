"""Pretrained models, against Hugging Face and against figures measured without this package."""

import functools
import re
import runpy

import pandas as pd
import pytest
import tiny
import torch
from judging import outcomes
from paths import ROOT
from transformer_lens import HookedTransformer
from transformers import AutoTokenizer

import interp
from interp import Feature, patching
from interp.core.names import DEFAULT_MODEL
from interp.studies.common.causal import split_sums
from interp.studies.common.decoys import large_digit
from interp.studies.components.circuit import carry_flips

pytestmark = pytest.mark.real

GPT2 = "openai-community/gpt2"
pretrained = functools.cache(interp.load_model)


@pytest.mark.parametrize("name", [GPT2, DEFAULT_MODEL])
def test_states_equal_hugging_faces(name):
    texts, hf = ["42", "1+2=", "Calculate: 278+145 = ", "Calculate: 278+146 = "], tiny.hugging_face(name)
    acts, tokenizer = interp.capture(pretrained(name), texts), AutoTokenizer.from_pretrained(name)
    assert type(pretrained(name)) is HookedTransformer and re.fullmatch("[0-9a-f]{40}", acts.meta["revision"])
    for i, text in enumerate(texts):
        assert tiny.relative_error(acts.values[:, i], tiny.hidden_states(hf, tokenizer.encode(text))[:, -1]) < 1e-4


@pytest.mark.parametrize("name", [GPT2, DEFAULT_MODEL])
def test_orderliness_matches_the_authors_metric_on_hugging_face_states(name):
    expected = pd.read_csv(ROOT / "tests/data/orderliness.csv").query("model == @name")
    both = expected.merge(interp.run_study("orderliness", pretrained(name)).table, on=list(expected.columns[:-1]))
    assert len(both) == len(expected) > 90
    assert (both.orderliness_x - both.orderliness_y).abs().max() <= 0.01 + 1e-9


def test_gpt2_has_a_shallow_number_line_and_the_default_model_only_its_tokens_order():
    gpt2, default = (outcomes(interp.run_study("orderliness", pretrained(name))) for name in (GPT2, DEFAULT_MODEL))
    assert gpt2["numbers_are_ordered"] == gpt2["number_line_is_shallow"] == "holds"
    assert default["numbers_are_ordered"] == default["number_line_is_shallow"] == "does not hold"


@pytest.mark.slow
def test_the_default_model_writes_a_space_before_the_next_number():
    settings = interp.Settings(items="0..25", layers=[32], bos=False)
    rises = interp.run_study("next-token", pretrained(DEFAULT_MODEL), settings).tables["rises"]
    papers, spaced = rises.query("role == 'predicts'"), rises.query("role == 'predicts after a space'")
    assert papers.next_token.tolist() == [" ", " "] and papers.number_next.max() == 0
    assert spaced.number_next.tolist() == [1, 1]


@pytest.mark.slow
def test_the_default_model_uses_the_carry_along_the_probes_pattern_too():
    """The central measurement of `carry-swap`, on its own pairs. The whole study is too slow for a test."""
    sums = split_sums(pretrained(DEFAULT_MODEL), interp.Settings(layers=[25]))
    for place in ("ones", "tens"):
        carry = Feature.carry(place)
        pattern = sums.direction(carry, "pattern")
        pairs, directions = sums.pairs(sums.test, carry, 80), [pattern, pattern.matched()]
        result = sums.interchange(pairs, carry, directions, rivals=[large_digit("b", place)])
        real, matched = result.table.itertuples()
        assert real.counterfactual >= 0.8 and matched.counterfactual <= 0.2 and real.kept_low > 0.5
        disputed = result.tables["rivals"].iloc[0]
        assert disputed.follows_feature_low > disputed.follows_rival_high


@pytest.mark.slow
def test_the_true_carry_mends_most_of_the_default_models_errors():
    table = interp.run_study("errors", pretrained(DEFAULT_MODEL), interp.Settings(n=300, layers=[25])).table
    _, true, wrong, random = table.itertuples()
    assert true.low > max(random.high, wrong.high) and true.mended > 0.5 and true.kept >= 0.95


@pytest.mark.slow
def test_a_hundred_nodes_pass_on_the_default_models_tens_carry():
    """The search of the study `circuit`, on half of its pairs."""
    sums = split_sums(pretrained(DEFAULT_MODEL), interp.Settings())
    ranking_pairs = carry_flips(sums, sums.fit, "tens", 8)
    test = carry_flips(sums, sums.test, "tens", 12, apart_from=ranking_pairs)
    search = patching.find_circuit(sums.model, ranking_pairs, test=test, sizes=[100], draws=1)
    (row,) = search.table.itertuples()
    assert row.faithfulness >= 0.9 and max(row.random, row.other_heads) <= 0.1
    assert search.tables["ranking"].query("component == 'head'")["name"].iloc[0] == "layer 25, head 0 (24.0)"


def test_gpt2_cannot_add_and_writes_the_space_before_a_number_itself():
    result = interp.run_study("carry-swap", pretrained(GPT2), interp.Settings(n=200))
    assert result.table.empty and "cannot add" in result.findings[0] and not result.meta["warnings"]
    assert interp.tokens(pretrained(GPT2), interp.Problem(12, 31)).token.tolist()[-2:] == ["␣=", "␣43"]


def test_the_answer_surfaces_late_and_only_with_the_norm():
    model, problems = pretrained(DEFAULT_MODEL), interp.sample_problems(40, answer_digits=3)
    lens, raw = (interp.logit_lens(model, problems, layers=[26, 32], norm=norm).table.top1 for norm in (True, False))
    assert lens[0] < 0.1 and lens[1] > 0.7 and raw.max() < 0.1


@pytest.mark.slow
def test_at_its_slot_a_probe_predicts_the_carry_before_a_swap_moves_it():
    model, carry = pretrained(DEFAULT_MODEL), Feature.carry("tens")
    train, test = interp.split_problems(interp.sample_problems(400, answer_digits=3))
    acts = interp.capture(model, train, layers=[1, 25])
    assert interp.fit_probes(acts, carry.value).table.accuracy.min() > 0.75
    pairs = patching.usable_pairs(model, interp.feature_pairs(test, carry, 60)).pairs
    direction = patching.fit_direction(acts, carry.value)
    table = patching.interchange(model, pairs, carry, directions=[direction, direction.matched()]).table
    rates = table.set_index(["direction", "layer"]).counterfactual
    assert rates["mean-diff", 25] > 0.7 and rates.drop(("mean-diff", 25)).max() < 0.2
    learned = patching.fit_das(model, interp.feature_pairs(train, carry, 96), carry, layers=25, steps=24)
    das, shuffled = patching.interchange(model, pairs, carry, directions=learned).table.counterfactual
    assert das > 0.7 and shuffled < 0.5


@pytest.mark.parametrize(
    "page",
    [p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in p.read_text()],
    ids=lambda p: p.name,
)
@pytest.mark.slow
def test_the_examples_in_the_docs_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(interp, "load_model", lambda name=DEFAULT_MODEL: pretrained(name), raising=False)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    assert "assert" in code, "an example checks its own result"
    exec(compile(code, str(page), "exec"), {})


def test_the_worked_example_runs():
    path = ROOT / "experiments/custom_ablation.py"
    result = interp.run_study(
        runpy.run_path(path)["run"], pretrained(DEFAULT_MODEL), interp.Settings(n=100, layers=[4])
    )
    assert result.table.direction.tolist() == ["mean-diff", "matched"] and result.plot().axes
    assert len(path.read_text().splitlines()) < 60


@pytest.mark.parametrize("at", ["last", "all"])
@torch.no_grad()
@pytest.mark.slow
def test_gpt2s_head_sweep_on_indirect_objects_equals_plain_hooks(at):
    model, text = pretrained(GPT2), "When {} and {} left, {} gave a book to"
    pairs = [
        (interp.Prompt(text.format(x, y, y), answer=f" {x}"), interp.Prompt(text.format(x, y, x), answer=f" {y}"))
        for x, y in (("Mary", "John"), ("Tom", "Anna"))
    ]
    bases, sources = (model.to_tokens([prompt.text for prompt in side]) for side in zip(*pairs, strict=True))
    answers = torch.tensor([[model.to_single_token(prompt.answer) for prompt in pair] for pair in pairs])
    given = model.run_with_cache(sources)[1]

    def gaps(tokens, hooks=()):
        return model.run_with_hooks(tokens, fwd_hooks=list(hooks))[:, -1].gather(1, answers).diff()

    start, end = gaps(bases), gaps(sources)
    table = patching.sweep(model, pairs, site="z", at=at, layers=None if at == "last" else [6, 10]).table
    assert len(table) == (144 if at == "last" else 24) and table.effect.max() > 0.15
    for row in table.itertuples():

        def patch(z, hook, head=row.head, positions=-1 if at == "last" else slice(None)):
            z[:, positions, head] = given[hook.name][:, positions, head]

        patched = gaps(bases, [(f"blocks.{row.layer - 1}.attn.hook_z", patch)])
        assert row.effect == pytest.approx(float(((patched - start) / (end - start)).mean()), abs=1e-3)


@pytest.mark.slow
def test_the_borrow_is_swapped_like_the_carry():
    model, borrow = pretrained(DEFAULT_MODEL), Feature.borrow("ones")
    train, test = interp.split_problems(interp.sample_problems(200, op="-", answer_digits=3))
    pairs = patching.usable_pairs(model, interp.feature_pairs(test, borrow, 40)).pairs
    table = patching.interchange(model, pairs, borrow, train=train, layers=25, directions=["mean-diff", "random"]).table
    assert table.counterfactual[0] > 0.5 and table.counterfactual[1] < 0.1
