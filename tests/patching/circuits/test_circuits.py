"""Circuit search against plain hooks and on the planted adder, circuits as edits and files, and the study."""

import pandas as pd
import pytest
import torch
from by_hand import OPTIONS, PAIR, TEMPLATE, ByHand
from paths import DATA
from planted import PROBLEMS, SCRATCH_TEMPLATE, Planted, scratch_adder

import interp
from interp import InputError, InterpWarning, Problem, Prompt, Result, StorageError
from interp.patching import Circuit, apply, find_circuit, measure
from interp.studies.common.causal import split_sums
from interp.studies.components.circuit import carry_flips
from interp.studies.components.circuit_parts import held_out_r2

OTHER = Problem(311, 208), Problem(140, 602)
PLANTED = {"template": "{a}+{b}="}
TRAIN, TEST = (interp.digit_pairs(half, "ones", 12, flip_carry=True) for half in interp.split_problems(PROBLEMS))
PLANTED_NODES = {(1, "head", 1, "last"), (2, "mlp", None, "last"), (3, "mlp", None, "last")}


@pytest.fixture(scope="module")
def adder():
    return Planted("digits").model


@pytest.fixture(scope="module")
def search(adder):
    return find_circuit(adder, TRAIN, test=TEST, **PLANTED)


def keys(ranking):
    return [(row.layer - 1, None if pd.isna(row.head) else row.head, int(row.token)) for row in ranking.itertuples()]


@pytest.mark.parametrize("family", ["gpt2", "neox", "llama3", "qwen3", "gemma2"])
def test_scores_and_faithfulness_equal_plain_hooks(load, family):
    model = load(family)
    scores, held_out = ByHand(model).scores(steps=3), ByHand(model, OTHER)
    largest = max(map(abs, scores.values()))
    for fast in (True, False):
        with interp.configure(fast=fast):
            result = find_circuit(model, [PAIR], test=[OTHER], sizes=[4, 30, 10**6], steps=3, draws=1, **OPTIONS)
        ranked = keys(result.tables["ranking"])
        assert dict(zip(ranked, result.tables["ranking"].score, strict=True)) == pytest.approx(scores, abs=1e-3)
        assert result.tables["ranking"].score.abs().is_monotonic_decreasing
        assert result.table.nodes.tolist() == [4, 30, sum(abs(score) > 1e-5 * largest for score in scores.values())]
        for row in result.table.itertuples():
            assert row.faithfulness == pytest.approx(held_out.ablated(ranked[row.nodes :]), abs=1e-3)
            assert row.lost == pytest.approx(1 - held_out.ablated(ranked[: row.nodes]), abs=1e-3)


def test_the_planted_circuit_and_nothing_else(search):
    assert set(Circuit.from_result(search).nodes) == PLANTED_NODES
    assert search.table.nodes.tolist() == [1, 2, 3] and search.table.chosen.tolist() == [False, False, True]
    assert search.table.faithfulness.tolist() == pytest.approx([0, 0, 1], abs=1e-3)
    assert search.table.lost.tolist() == pytest.approx([1, 1, 1], abs=1e-3)
    assert search.table[["random", "other_heads"]].abs().max().max() < 1e-3
    assert search.table.top_token.tolist() == [0, 0, 1]
    assert (search.meta["n_nodes"], search.meta["n_candidates"]) == (72, 60)  # nothing differs at a's first digit
    assert "3 of 72 nodes have a faithfulness of 1.00" in search.findings[0]


def test_random_circuits_do_well_once_they_are_most_of_the_model(model):
    result = find_circuit(model, [PAIR], test=[OTHER], by_position=False, sizes=[15], target=2, **OPTIONS)
    assert result.table.random.item() == pytest.approx(1, abs=1e-3) and "No size" in result.findings[0]


def test_the_size_is_chosen_without_the_test_pairs(adder):
    tens = interp.digit_pairs(PROBLEMS, "tens", 12, flip_carry=False)
    row = find_circuit(adder, TRAIN, test=tens, **PLANTED).table.query("chosen").iloc[0]
    assert (row.nodes, row.train, row.faithfulness) == pytest.approx((3, 1, 0), abs=1e-3)


def test_pairs_that_rank_the_nodes_are_not_tested_on(adder):
    with pytest.raises(InputError, match="every test pair shares a prompt"):
        find_circuit(adder, TRAIN, test=[pair[::-1] for pair in TRAIN], **PLANTED)
    with pytest.warns(InterpWarning, match="2 test pairs share"):
        result = find_circuit(adder, TRAIN, test=[TRAIN[0], (TRAIN[1][0], TRAIN[2][1]), *TEST], **PLANTED)
    assert (result.meta["n"], result.meta["left_out"], result.tables["pairs"].pair.min()) == (12, 2, 2)


def test_without_positions_a_score_is_their_sum(model):
    options = {"test": [OTHER], "sizes": [10**4], "steps": 2, "draws": 1, **OPTIONS}
    apart, whole = (find_circuit(model, [PAIR], by_position=by, **options) for by in (True, False))
    scores = whole.tables["ranking"].set_index("name").score.to_dict()
    assert scores == pytest.approx(apart.tables["ranking"].groupby("name").score.sum().to_dict(), abs=1e-4)
    assert whole.table.nodes.max() == 15 and whole.table.faithfulness.iloc[-1] == pytest.approx(1, abs=1e-3)


def test_positions_follow_names_through_prompts_of_other_lengths(model):
    def pairs(opening):
        template = opening + "{x}=>?"
        return [tuple(Prompt.from_template(template, {"x": x}, answer=x[0]) for x in ("ab", "cd"))]

    with torch.no_grad():
        result = find_circuit(model, pairs("1") + pairs("123"), test=pairs("45"), sizes=[10**4], min_gap=0)
    lanes = result.tables["ranking"].sort_values("token").position.unique().tolist()
    assert lanes == ["position 0", "position 1", "position 2", "x", "x+1", "x+2", "last"]
    assert result.table.faithfulness.item() == pytest.approx(1, abs=1e-3)


def test_a_metric_of_ones_own(model):
    train, test = ([tuple(f"{p.a}+{p.b}=" for p in pair)] for pair in (PAIR, OTHER))
    options = {"test": test, "min_gap": 0, "sizes": [10**4], "steps": 1, "draws": 1}
    table = find_circuit(model, train, metric=lambda logits, base, source: logits[-1, 5], **options).table
    assert table.faithfulness.item() == pytest.approx(1, abs=1e-3) and table.top_token.isna().all()
    with pytest.raises(InputError, match="no gradient"):
        find_circuit(model, train, metric=lambda logits, base, source: logits[-1, 5].item(), **options)


def test_a_circuit_as_an_edit_gives_what_the_search_measured(model):
    result, hand = find_circuit(model, [PAIR], test=[OTHER], sizes=[20], **OPTIONS), ByHand(model, OTHER)
    circuit, (base, source) = Circuit.from_result(result), OTHER
    variants = {"alone": circuit.alone(base), "removed": circuit.removed({source: base})}
    gaps = measure(model, [source], variants, metric="logit-diff", against=[base.answer], template=TEMPLATE).table.value
    expected = [result.table.faithfulness.item(), 1 - result.table.lost.item()]
    assert ((gaps - hand.start) / (hand.end - hand.start)).tolist() == pytest.approx(expected, abs=1e-3)
    with apply(model, circuit.alone(base), template=TEMPLATE), torch.no_grad():
        assert float(hand.gap(model(hand.source))) == pytest.approx(gaps[0], abs=1e-4)


def test_the_planted_circuit_alone_decides_the_tens_digit(adder):
    circuit, (bases, sources) = Circuit(PLANTED_NODES), zip(*TEST, strict=True)
    with apply(adder, circuit.alone(bases)):  # the ones digit is written at another position, as in the base
        assert interp.answers(adder, sources, **PLANTED) == [s.answer // 10 * 10 + b.answer % 10 for b, s in TEST]
    with apply(adder, circuit.removed(bases)):
        assert interp.answers(adder, sources, **PLANTED) == [b.answer // 10 * 10 + s.answer % 10 for b, s in TEST]


def test_nothing_passes_outside_a_circuit_however_long_the_answer(model):
    prompts = [Prompt(text, answer="wxyz") for text in ("abcd=", "efgh=")]
    idle = Circuit([(3, "mlp", None, "position 0")]).alone("ijkl=")
    expected = measure(model, [Prompt("ijkl=", answer="wxyz")], {"none": []}).table.value.item()
    assert measure(model, prompts, {"alone": idle}).tables["prompts"].value.tolist() == pytest.approx([expected] * 2)
    with apply(model, idle):
        written = interp.generate(model, prompts, max_tokens=5)
    assert written == interp.generate(model, ["ijkl="] * 2, max_tokens=5)


def test_numbered_positions_under_another_bos_are_refused(model):
    circuit = Circuit([(1, "mlp", None, "position 2")], interp.provenance(model) | {"bos": True})
    with pytest.raises(InputError, match="found with bos=True"):
        measure(model, [Prompt("abcd=", answer="w")], {"alone": circuit.alone("ijkl=")}, bos=False)


def test_a_circuit_that_does_not_fit_is_named(model, search):
    def run(circuit, source=PAIR[1]):
        return measure(model, PAIR[:1], {"cut": circuit.removed(source)})

    for node in ((4, "mlp", None, "last"), (1, "head", 4, "last")):
        with pytest.raises(InputError, match="has no such part"):
            run(Circuit([node]))
    with pytest.raises(InputError, match="do not align"):
        run(Circuit(PLANTED_NODES), Problem(1, 2))
    with pytest.raises(InputError, match="nodes at year, and these prompts have only"):
        run(Circuit([(1, "mlp", None, "year")]))
    with pytest.warns(InterpWarning, match="runs without those nodes"):
        run(Circuit([(1, "mlp", None, "a.thousands")]))
    with pytest.raises(InputError, match="has other weights"):
        run(Circuit.from_result(search))
    with pytest.raises(InputError, match="ranks no nodes"):
        Circuit.from_result(run(Circuit(PLANTED_NODES)))
    for node in (
        (0, "mlp", None, "last"),
        (1, "mlp", 2, "last"),
        (1, "head", None, "last"),
        (1, "head", 1, -1),
        (1, 2),
    ):
        with pytest.raises(InputError):
            Circuit([node])


def test_a_circuit_and_its_search_load_back(search, tmp_path):
    circuit = Circuit.from_result(search)
    loaded = Circuit.load(circuit.save(tmp_path / "circuit.json"))
    assert loaded == circuit and loaded.meta == circuit.meta
    again = Result.load(search.save(tmp_path))
    pd.testing.assert_frame_equal(again.tables["ranking"], search.tables["ranking"])
    assert Circuit.from_result(again) == circuit and len(Circuit.from_result(again, nodes=5).nodes) == 5


def test_the_saved_samples_still_open():
    result = Result.load(DATA / "format-3/circuit-search.json")
    assert set(Circuit.load(DATA / "circuit-1/circuit.json").nodes) == PLANTED_NODES
    assert set(Circuit.from_result(result).nodes) == PLANTED_NODES and result.plot().axes[0].get_xscale() == "log"
    assert [text.get_text() for text in result.plot("diagram").axes[0].texts if text.get_text()] == ["1"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:100], "damaged"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "Upgrade"),
        (lambda text: text.replace('"mlp"', '"MLP"'), "did you mean 'mlp'"),
        (lambda text: text.replace('"position"', '"at"'), "damaged"),
    ],
)
def test_a_damaged_circuit_is_refused(change, message, tmp_path):
    (path := tmp_path / "circuit.json").write_text(change((DATA / "circuit-1/circuit.json").read_text()))
    with pytest.raises(StorageError, match=message):
        Circuit.load(path)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.slow
def test_the_study_recovers_the_planted_adder(adder, reverse, tmp_path):
    model, template = (scratch_adder(), SCRATCH_TEMPLATE) if reverse else (adder, PLANTED["template"])
    settings = interp.Settings(problems=PROBLEMS, template=template, pairs=12)
    result = interp.run_study("circuit", model, settings)
    result = result if reverse else Result.load(result.save(tmp_path))
    slot = "answer.tens" if reverse else "last"
    assert set(Circuit.from_result(result, place="ones").nodes) == {(*n[:3], slot) for n in PLANTED_NODES}
    assert result.table.faithfulness.tolist() == pytest.approx([1] * len(result.table), abs=1e-3)

    paths = result.tables["paths"].set_index("path").effect
    assert paths["embedding at both digits → its values"] == pytest.approx(1, abs=1e-3)
    assert paths["embedding at both digits → its keys"] == pytest.approx(0, abs=1e-3)
    out = paths[paths.index.str.startswith("layer 1, head 1")].round(2).tolist()
    assert out == [1, 0, 1, 0]  # to layer 2's MLP and not 3's, and to the logits only through MLPs
    blocked, control = result.tables["knockout"].accuracy
    sums = split_sums(model, settings)
    tested = carry_flips(sums, sums.test, "ones", 12, apart_from=carry_flips(sums, sums.fit, "ones", 12))
    carries = [base.carry("ones") for base in {base for base, _ in tested}]
    assert 0 < blocked == pytest.approx(carries.count(0) / len(carries)) and control == 1  # just the carries are lost

    neurons = result.tables["neurons"].set_index("name")
    assert neurons.effect["layer 3, neuron 0"] == pytest.approx(1, abs=1e-3)
    assert neurons.r2_digit["layer 3, neuron 0"] > 0.99 > 0.5 > neurons.r2_column_sum["layer 3, neuron 0"]
    above_nine = result.tables["responses"].query("name == 'layer 2, neuron 0'")
    assert above_nine.activation.tolist() == pytest.approx((above_nine.column_sum - 9).clip(lower=0).tolist(), abs=1e-3)
    assert "at the answer position, is layer 1, head 1 (0.1)" in result.findings[1]


def test_the_studys_test_pairs_share_no_operands_with_those_that_rank(adder):
    sums = split_sums(adder, interp.Settings(problems=PROBLEMS, **PLANTED))
    ranking = carry_flips(sums, sums.fit, "ones", 100)
    free, apart = (carry_flips(sums, sums.test, "ones", 100, taken) for taken in ((), ranking))
    taken, free, apart = ({problem.group for pair in pairs for problem in pair} for pairs in (ranking, free, apart))
    assert taken & free and not taken & apart


def test_r2_is_held_out():
    assert held_out_r2(pd.Series([1.0, 1, 5, 5]), [0, 0, 1, 1]) == 1
    assert held_out_r2(pd.Series([1.0, 5, 1, 5]), [0, 0, 1, 1]) == -3
    assert held_out_r2(pd.Series([1.0, 5, 2, 4]), [0, 1, 2, 3]) == 0
