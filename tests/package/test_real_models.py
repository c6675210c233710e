"""Pretrained models, against Hugging Face and against figures measured without this package."""

import re
import runpy

import pandas as pd
import pytest
import tiny
import torch
from judging import FAILS, HOLDS, outcomes
from paths import DATA, ROOT
from transformer_lens import HookedTransformer
from transformers import AutoTokenizer

import interp
from interp import Feature, patching
from interp.core.names import DEFAULT_MODEL
from interp.studies.common.decoys import large_digit

pytestmark = [pytest.mark.real, pytest.mark.slow]

GPT2, GRANITE = "openai-community/gpt2", "ibm-granite/granite-4.0-350m"
CARRY_LAYER = 25
"""Where the default model uses its carries."""


@pytest.mark.parametrize("name", [GPT2, DEFAULT_MODEL, GRANITE])
def test_states_equal_hugging_faces(pretrained, name):
    texts, hf = ["42", "1+2=", "Calculate: 278+145 = ", "Calculate: 278+146 = "], tiny.hugging_face(name)
    acts, tokenizer = interp.capture(pretrained(name), texts), AutoTokenizer.from_pretrained(name)
    assert type(pretrained(name)) is HookedTransformer and re.fullmatch("[0-9a-f]{40}", acts.meta["revision"])
    for i, text in enumerate(texts):
        assert tiny.relative_error(acts.values[:, i], tiny.hidden_states(hf, tokenizer.encode(text))[:, -1]) < 1e-4


def test_the_default_model_as_a_bridge_passes_its_trials_and_sweeps_alike(pretrained):
    pairs = [(interp.Problem(123, 456), interp.Problem(761, 132))]
    ours, expected = (
        patching.sweep(model, pairs, site="z", layers=CARRY_LAYER, at="last")
        for model in (tiny.as_bridge(DEFAULT_MODEL), pretrained(DEFAULT_MODEL))
    )
    assert (ours.meta["class"], ours.meta["path"]) == ("TransformerBridge", "fast")
    assert ours.table.effect.tolist() == pytest.approx(expected.table.effect.tolist(), abs=1e-4)


@pytest.mark.parametrize(("name", "number_line"), [(GPT2, HOLDS), (DEFAULT_MODEL, FAILS)])
def test_orderliness_matches_the_authors_metric_and_only_gpt2_has_a_number_line(pretrained, name, number_line):
    result = interp.run_study("orderliness", pretrained(name))
    expected = pd.read_csv(DATA / "orderliness.csv").query("model == @name")
    both = expected.merge(result.table, on=list(expected.columns[:-1]))
    assert len(both) == len(expected) > 90
    assert (both.orderliness_x - both.orderliness_y).abs().max() <= 0.01 + 1e-9
    judged = outcomes(result)
    assert judged["numbers_are_ordered"] == judged["number_line_is_shallow"] == number_line


def test_gpt2_cannot_add_and_writes_the_space_before_a_number_itself(pretrained):
    result = interp.run_study("carry-swap", pretrained(GPT2), interp.Settings(n=60))
    assert result.table.empty and "cannot add" in result.findings[0] and not result.meta["warnings"]
    assert interp.tokens(pretrained(GPT2), interp.Problem(12, 31)).token.tolist()[-2:] == ["␣=", "␣43"]


@pytest.mark.parametrize("at", ["last", "all"])
@torch.no_grad()
def test_gpt2s_head_sweep_on_indirect_objects_equals_plain_hooks(pretrained, at):
    model, text = pretrained(GPT2), "When {} and {} left, {} gave a book to"
    pairs = [
        (interp.Prompt(text.format(x, y, y), answer=f" {x}"), interp.Prompt(text.format(x, y, x), answer=f" {y}"))
        for x, y in (("Mary", "John"), ("Tom", "Anna"))
    ]
    bases, sources = (model.to_tokens([prompt.text for prompt in side]) for side in zip(*pairs, strict=True))
    answers = torch.tensor([[model.to_single_token(prompt.answer) for prompt in pair] for pair in pairs])
    (base_logits, of_bases), (source_logits, of_sources) = model.run_with_cache(bases), model.run_with_cache(sources)
    heads, positions = range(model.cfg.n_heads), -1 if at == "last" else slice(None)

    def gaps(logits):
        """The logit of each source's answer less that of its base's, shaped (copy of the pairs, pair)."""
        return logits[:, -1].unflatten(0, (-1, len(pairs)))[:, [[0], [1]], answers].diff()[..., 0]

    def effects(block):
        """Run one copy of the pairs for each head, in which that head is patched."""

        def patch(z, hook):
            for head, copy in zip(heads, z.split(len(pairs)), strict=True):
                copy[:, positions, head] = of_sources[hook.name][:, positions, head]

        copies, hooks = of_bases["resid_pre", block].repeat(len(heads), 1, 1), [(f"blocks.{block}.attn.hook_z", patch)]
        final = model.run_with_hooks(copies, start_at_layer=block, stop_at_layer=model.cfg.n_layers, fwd_hooks=hooks)
        patched = model.unembed(model.ln_final(final[:, -1:]))
        return ((gaps(patched) - gaps(base_logits)) / (gaps(source_logits) - gaps(base_logits))).mean(1).tolist()

    table = patching.sweep(model, pairs, site="z", at=at, layers=None if at == "last" else [6, 10]).table
    assert len(table) == (144 if at == "last" else 24) and table.effect.max() > 0.15
    for layer, rows in table.groupby("layer"):
        assert rows.sort_values("head").effect.tolist() == pytest.approx(effects(layer - 1), abs=1e-3)


def test_the_default_model_writes_a_space_before_the_next_number(pretrained):
    settings = interp.Settings(items="8..11", layers=[32], bos=False)
    rises = interp.run_study("next-token", pretrained(DEFAULT_MODEL), settings).tables["rises"]
    papers, spaced = rises.query("role == 'predicts'"), rises.query("role == 'predicts after a space'")
    assert papers.next_token.tolist() == [" ", " "] and papers.number_next.max() == 0
    assert spaced.number_next.tolist() == [1, 1]


def test_the_worked_example_runs(pretrained):
    path, settings = ROOT / "experiments/custom_ablation.py", interp.Settings(n=40, layers=[4])
    result = interp.run_study(runpy.run_path(path)["run"], pretrained(DEFAULT_MODEL), settings)
    assert result.table.direction.tolist() == ["mean-diff", "matched"] and result.plot().axes
    assert len(path.read_text().splitlines()) < 60


def test_the_borrow_is_swapped_like_the_carry(pretrained):
    model, borrow = pretrained(DEFAULT_MODEL), Feature.borrow("ones")
    train, test = interp.split_problems(interp.sample_problems(120, op="-", answer_digits=3))
    pairs = patching.usable_pairs(model, interp.feature_pairs(test, borrow, 40)).pairs
    options = {"train": train, "layers": CARRY_LAYER, "directions": ["mean-diff", "random"]}
    along_the_borrow, at_random = patching.interchange(model, pairs, borrow, **options).table.counterfactual
    assert along_the_borrow > 0.5 and at_random < 0.1


def test_granites_tens_are_written_through_the_code_and_not_by_the_unembedding(pretrained):
    settings = interp.Settings(n=400, pairs=32, layers=[27])
    result = interp.run_study("answer-code", pretrained(GRANITE), settings)
    assert result.meta["one_token"] and result.table.query("part == 'mod 100'").low.item() > 0.8
    swaps = result.tables["swaps"]
    assert swaps.counterfactual.min() > 0.6 and swaps.matched.max() <= 0.1 and swaps.direct.max() < 0.4


class TestTheDefaultModelsSums:
    """The main findings on addition. All use one pool of sums, whose prompts the model reads only once."""

    POOL = interp.sample_problems(300, digits=3, answer_digits=3, seed=interp.Settings().seed)
    """The sums that a study draws for `n=300`."""
    TRAIN, TEST = interp.split_problems(POOL)

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, pretrained):
        model = pretrained(DEFAULT_MODEL)
        with interp.reusing_prefixes(model, memory=2**30):
            yield model

    @pytest.fixture(scope="class")
    @classmethod
    def solved(cls, model):
        """The test sums that the model solves. Scoring the whole pool stores all its prefixes."""
        is_solved = dict(zip(cls.POOL, interp.solves(model, cls.POOL, exact_tokens=True), strict=True))
        return [problem for problem in cls.TEST if is_solved[problem]]

    @pytest.fixture(scope="class")
    @classmethod
    def states(cls, model, solved):
        """The training sums' activations, by the position at which a carry is needed."""
        return interp.capture_each(model, cls.TRAIN, ["answer.tens", "answer.hundreds"], layers=[1, CARRY_LAYER])

    def test_the_answer_surfaces_late_and_only_with_the_norm(self, model, solved):
        lens, raw = (
            interp.logit_lens(model, self.TEST[:40], layers=[26, 32], norm=norm).table.top1 for norm in (True, False)
        )
        assert lens[0] < 0.1 and lens[1] > 0.7 and raw.max() < 0.1

    @pytest.mark.parametrize("place", ["ones", "tens"])
    def test_the_carry_is_used_along_the_probes_pattern_too(self, model, solved, states, place):
        """This is the central measurement of `carry-swap`. The whole study is too slow for a test."""
        carry = Feature.carry(place)
        pattern = patching.fit_direction(states[carry.at], carry.value, "pattern").select([CARRY_LAYER])
        pairs = interp.feature_pairs(solved, carry, 80) + interp.feature_pairs(solved, carry, 40, same=True)
        directions, rivals = [pattern, pattern.matched()], [large_digit("b", place)]
        result = patching.interchange(model, pairs, carry, directions=directions, rivals=rivals)
        real, matched = result.table.itertuples()
        assert real.counterfactual >= 0.8 and matched.counterfactual <= 0.2 and real.kept_low > 0.5
        disputed = result.tables["rivals"].iloc[0]
        assert disputed.follows_feature_low > disputed.follows_rival_high

    def test_a_probe_predicts_the_carry_before_a_swap_moves_it(self, model, solved, states):
        carry = Feature.carry("tens")
        assert interp.fit_probes(states[carry.at], carry.value).table.accuracy.min() > 0.75
        pairs, direction = (
            interp.feature_pairs(solved, carry, 40),
            patching.fit_direction(states[carry.at], carry.value),
        )
        table = patching.interchange(model, pairs, carry, directions=[direction, direction.matched()]).table
        rates = table.set_index(["direction", "layer"]).counterfactual
        assert rates["mean-diff", CARRY_LAYER] > 0.7 and rates.drop(("mean-diff", CARRY_LAYER)).max() < 0.2

    def test_das_learns_the_carry_and_its_control_does_not(self, model, solved):
        carry = Feature.carry("tens")
        training = interp.feature_pairs(self.TRAIN, carry, 96)
        learned = patching.fit_das(model, training, carry, layers=CARRY_LAYER, steps=24)
        pairs = interp.feature_pairs(solved, carry, 60)
        das, shuffled = patching.interchange(model, pairs, carry, directions=learned).table.counterfactual
        assert das > 0.7 and shuffled < 0.5

    def test_the_true_carry_fixes_most_errors(self, model, solved):
        table = interp.run_study("errors", model, interp.Settings(n=300, layers=[CARRY_LAYER])).table
        _, true, wrong, random = table.itertuples()
        assert true.low > max(random.high, wrong.high) and true.mended > 0.5 and true.kept >= 0.95

    def test_a_hundred_nodes_pass_on_the_tens_carry(self, model, solved):
        """This is the search of the study `circuit`, on half as many pairs."""

        def carry_flips(problems, n):
            drawn = interp.digit_pairs(problems, "tens", 2 * n, flip_carry=True, keep_digit=True)
            return patching.usable_pairs(model, drawn).pairs[:n]

        ranking_pairs, test = carry_flips(self.TRAIN, 8), carry_flips(solved, 12)
        search = patching.find_circuit(model, ranking_pairs, test=test, sizes=[100], draws=1)
        (row,) = search.table.itertuples()
        assert row.faithfulness >= 0.9 and max(row.random, row.other_heads) <= 0.1
        assert search.tables["ranking"].query("component == 'head'")["name"].iloc[0] == "layer 25, head 0 (24.0)"
