"""An explanation's numbers, against Hugging Face and plain hooks, and on planted models."""

import functools

import planted_neurons
import pytest
import tiny
import torch
from planted_columns import SUMS, TEMPLATE, column_adder
from transformer_lens import HookedTransformer, HookedTransformerConfig

import interp
from interp import InputError, Problem, Prompt, patching

SAID = Prompt("Mary and John gave it to", answer=" Mary")


@functools.cache
def on_columns(account, problem, **options):
    return interp.explain(column_adder(account), problem, template=TEMPLATE, **options)


@pytest.mark.parametrize("family", ["gpt2", "neox", "gemma2", "olmo2", "granite3", "mistral-window"])
@pytest.mark.parametrize("as_bridge", [False, True])
def test_direct_effects_sum_to_hugging_faces_logit_difference(load, bridge, checkpoint, family, as_bridge):
    model = (bridge if as_bridge else load)(family)
    result = interp.explain(model, SAID, against=" John")
    ours, other = (interp.tokens(model, Prompt(SAID.text, answer=name)).id.tolist() for name in (" Mary", " John"))
    k = next(k for k in range(len(ours)) if ours[k] != other[k])
    logits = tiny.hugging_face(checkpoint(family))(torch.tensor([ours[:k]])).logits[0, -1].detach()
    expected = pytest.approx(float(logits[ours[k]] - logits[other[k]]), abs=2e-4)
    assert result.table.effect.sum() == expected and result.meta["logit_diff"] == expected
    assert {"layer", "component", "head", "effect"} <= set(result.table)


def test_a_wrong_answer_is_set_against_the_true_one_with_the_models_own_numbers(model):
    result, problem = interp.explain(model, "286+151"), Problem(286, 151)
    logits = interp.logits(model, [problem])[0]
    true = model.tokenizer.convert_tokens_to_ids("4")
    assert result.meta["is_right"] is False and result.meta["rival"] == "4"
    assert result.meta["logit_diff"] == pytest.approx(float(logits.max() - logits[true]), abs=1e-4)
    assert result.tables["tokens"].probability.dropna().iloc[0] == pytest.approx(
        float(logits.softmax(0).max()), rel=1e-4
    )
    lens = interp.top_tokens(model, problem, k=1).table
    assert result.tables["lens"].query("token == 1").top.tolist() == lens.token.tolist()


def test_knockouts_and_attention_are_those_of_plain_hooks(model):
    others = [Prompt("Anne and Paul gave it to", answer=" Anne"), Prompt("Tom and Sue lent it to", answer=" Tom")]
    result = interp.explain(model, SAID, against=" John", reference=others)
    tokens, other = (interp.tokens(model, Prompt(SAID.text, answer=name)).id.tolist() for name in (" Mary", " John"))
    fed = torch.tensor([tokens[:-4]])  # up to the space
    mean = interp.capture(model, [one.text + " " for one in others], at="last", site="z").layer(2).mean(0)

    def knock_out(z, hook):
        z[0, -1, 3] = mean[3]

    with torch.no_grad():
        logits = model.run_with_hooks(fed, fwd_hooks=[("blocks.1.attn.hook_z", knock_out)])[0, -1]
        cache = model.run_with_cache(fed)[1]
    left = float(logits[tokens[-4]] - logits[other[-4]])
    fall = result.table.query("layer == 2 and head == 3").knockout.item()
    assert result.meta["logit_diff"] - fall == pytest.approx(left, abs=1e-4)
    for (layer, head), rows in result.tables["attention"].groupby(["layer", "head"]):
        assert rows.attention.tolist() == pytest.approx(cache["pattern", layer - 1][0, head, -1].tolist(), abs=1e-5)


def test_a_planted_right_answer_is_written_by_the_last_mlp_and_swapped_where_the_digits_arrive():
    result = on_columns("carry", "286+151", token=2)
    assert (result.meta["written"], result.meta["is_right"], result.meta["departs_at"]) == ("437", True, None)
    assert result.table.query("effect != 0")["name"].tolist() == ["layer 4, MLP (MLP 3)", "output bias"]
    assert result.meta["leads_from"] == 4 and result.meta["logit_diff"] == pytest.approx(1, abs=1e-3)
    swaps = result.tables["swaps"].set_index("layer").logit_diff
    assert swaps[0] == pytest.approx(1, abs=1e-3) and swaps[3] == swaps[5] == pytest.approx(-1, abs=1e-3)
    strongest = result.tables["attention"].query("layer == 3 and attention > 0.9")
    assert len(strongest) and set(strongest.position) <= {1, 5}  # the tens digits


def test_a_planted_wrong_answer_departs_where_it_is_written():
    """This adder misses a carry that passes through a column which sums to 9."""
    result = on_columns("lookahead", "256+147")
    assert [result.meta[key] for key in ("written", "true_answer", "token", "rival")] == ["303", "403", "3", "4"]
    assert result.meta["departs_at"] == 4 and "departs from the true answer at layer 4" in result.findings[2]
    assert (
        interp.answers(
            column_adder("lookahead"), [Problem(*map(int, result.meta["source"].split("+")))], template=TEMPLATE
        )[0]
        // 100
        == 4
    )


def test_the_closest_call_of_a_right_answer_is_explained():
    model = column_adder("carry")
    model.b_U[model.tokenizer.convert_tokens_to_ids("8")] += 0.5
    meta = interp.explain(model, "286+151", template=TEMPLATE).meta
    assert (meta["token_number"], meta["token"], meta["rival"]) == (3, "7", "8")


def test_an_answer_that_runs_on_is_set_against_its_ending():
    model = column_adder("carry")
    model.W_U[:, model.tokenizer.eos_token_id] = 0
    model.b_U[model.tokenizer.eos_token_id] = -5
    meta = interp.explain(model, "286+151", template=TEMPLATE).meta
    assert (meta["is_right"], meta["token_number"], meta["rival"], meta["rival_is"]) == (False, 4, "</s>", "an ending")
    assert meta["departs_at"] is not None


def test_plots_are_the_planted_neurons_over_the_digits_and_saved_neurons_add_rules(result_of, tmp_path):
    saved = result_of("neurons", "neurons with rules")
    model = planted_neurons.adder()
    result = interp.explain(model, "286+151", against=438, neurons=saved, template=TEMPLATE)
    plot = result.tables["plots"].query("name == 'layer 3, neuron 10'")
    ones = plot.query("place == 'ones'")
    assert len(ones) == 100 and ones.activation.tolist() == pytest.approx((430 + ones.x + ones.y) / 100)
    assert plot.query("is_explained")[["x", "y"]].values.tolist() == [[6, 1], [8, 5], [2, 1]]
    assert "range of the result" in plot.note.iloc[0]
    groups = result.tables["patches"].query("kind == 'saved group'").set_index("name")
    assert groups.writes["the result's size (4)"][-1] == "7" and groups.changed["the result's size (4)"]
    assert not groups.matched_changed.any()
    with pytest.raises(InputError, match="other weights"):
        interp.explain(planted_neurons.adder("mixed"), "286+151", neurons=saved, template=TEMPLATE)
    with pytest.raises(InputError, match="found with template"):
        interp.explain(model, "286+151", neurons=saved, template="{a}+{b}={answer}")


def test_a_saved_direction_is_plotted_and_removed_at_its_own_position(tmp_path):
    model = column_adder("carry")
    acts = interp.capture(model, SUMS[:300], at="answer.tens", layers=[0, 2], template=TEMPLATE)
    path = patching.fit_direction(acts, lambda problem: problem.carry("ones")).save(tmp_path / "carry.safetensors")
    result = interp.explain(model, "286+157", token=1, directions=[path], template=TEMPLATE)
    row = result.tables["patches"].query("kind == 'saved direction'").iloc[0]
    assert (row["name"], row.writes) == ("carry, at answer.tens and layer 2", "43\N{HORIZONTAL ELLIPSIS}")
    ones = result.tables["plots"].query("name == @row['name'] and place == 'ones'")
    assert abs(ones.activation.corr((ones.x + ones.y > 9).astype(float))) > 0.99
    assert "most harmful of 2" in result.meta["notes"][0]
    assert "no held-out test" in interp.explain(model, SUMS[0], directions=path, template=TEMPLATE).meta["notes"][1]


def test_a_model_of_tokens_with_no_mlp_is_explained_without_neurons():
    shape = {"n_layers": 2, "d_model": 16, "n_heads": 2, "d_head": 8, "n_ctx": 8, "d_vocab": 11}
    model = HookedTransformer(HookedTransformerConfig(**shape, attn_only=True, device="cpu", seed=0))
    result = interp.explain(model, Prompt.from_tokens([1, 2, 3], answer=[4, 5]), against=[4, 6])
    logits = model(torch.tensor([[1, 2, 3, 4]]))[0, -1].detach()
    assert result.table.effect.sum() == pytest.approx(float(logits[5] - logits[6]), abs=1e-4)
    assert "Neurons are left out" in result.meta["notes"][0] and "set to zero" in result._repr_html_()


@pytest.mark.parametrize("text", ["286 + 151", " 286+151 = ", "286+151="])
def test_a_sum_may_be_typed_with_spaces(text):
    assert on_columns("carry", text).meta["prompt"] == "286+151"


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        *((text, {}, "cannot read") for text in ("286+", "1+2+3", "2.5+1", "", "two and two", "6/3", "1+2=3")),
        ("1 2+3", {}, "cannot read"),
        ("1,5+2", {}, "cannot read"),
        ("286+151", {"against": 437}, "is the same as its answer"),
        ("286+151", {"against": 43}, "only stops earlier"),
        ("286+151", {"reference": ["12+"]}, "cannot read"),
        ("286+151", {"against": "many"}, "whole number"),
        ("286+151", {"against": 438, "token": 1}, "not both"),
        ("286+151", {"token": 9}, "token must be"),
        (Prompt("a", answer="b" * 33), {}, "up to 32 tokens"),
    ],
)
def test_what_cannot_be_explained_gets_one_line(model, prompt, options, message):
    with pytest.raises(InputError, match=message) as raised:
        interp.explain(model, prompt, **options)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("format", [{"template": TEMPLATE}, {"chat": True}])
@pytest.mark.parametrize("at", ["last", "a"])
def test_edits_in_force_act_as_they_do_in_any_other_call(model, format, at):
    problem, edit = Problem(286, 151), patching.Ablate(site="mlp_out", layers=1, at=at, reference=SUMS[:9])
    with patching.apply(model, edit):
        result = interp.explain(model, problem, against=537, **format)
        logits = interp.logits(model, [problem], at="answer.hundreds", **format)[0]
    four, five = model.tokenizer.convert_tokens_to_ids(["4", "5"])
    assert result.meta["logit_diff"] == pytest.approx(float(logits[four] - logits[five]), abs=1e-4)
    assert "edits or hooks in force" in result._repr_html_()


def test_references_are_read_as_the_prompt_is_and_none_is_dropped_in_silence(model):
    as_text, as_problems = (
        interp.explain(model, "286+151", against=438, reference=reference)
        for reference in (["311+222", "12+30"], [Problem(311, 222), Problem(12, 30)])
    )
    assert as_text.table.equals(as_problems.table) and as_text.meta["n_references"] == 1
    assert as_text.meta["notes"][0].startswith("1 of the references are left out")
    assert as_text.tables["patches"].query("kind == 'neuron'").matched_logit_diff.notna().all()


def test_a_slip_before_the_explained_token_is_not_put_down_to_a_patch():
    result = on_columns("lookahead", "256+147", against=404)
    unedited = result.tables["patches"].iloc[0]
    assert (unedited.writes, unedited.changed) == ("403", False)
    assert "of the true answer" in result.findings[1] and "though the model writes others" in result.findings[1]


@pytest.mark.parametrize("at", [None, -1])
def test_saved_neurons_and_directions_may_be_at_any_kind_of_position(model, at):
    saved = patching.top_neurons(model, SUMS[:4], at=at, top=144, kind="mean")
    directions = [
        patching.fit_direction(interp.capture(model, SUMS[:12], at=at, layers=1), [0, 1] * 6)
        for at in (-2, "answer.ones")
    ]
    result = interp.explain(model, Problem(286, 151), neurons=saved, directions=directions, token=1)
    plots = result.tables["plots"].drop_duplicates("name")
    assert plots.note[:4].tolist() == ["Among the saved neurons."] * 4 and "at -2 and layer 1" in plots["name"].iloc[4]
    assert result.meta["notes"][-1].endswith("with the answer that is fed in, has no position 'answer.ones'.")
