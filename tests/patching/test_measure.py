import pytest
import torch
from planted import PROBLEMS, TEMPLATE

import interp
from interp import InputError, Problem, Prompt
from interp.engine.runner import Runner
from interp.patching import Ablate, Replace, Steer, apply, fit_direction, measure, measurement

PROMPTS = [
    Prompt(f"{text}=", {"x": (0, 1)}, answer=answer) for text, answer in (("pq", "ab"), ("rst", "cd"), ("u", "ef"))
]
ROWS = 3 * torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
VARIANTS = {"none": [], "replaced": [Replace(layers=1, at="x", values=ROWS)]}


@torch.no_grad()
def by_hooks(model):
    """For each variant and prompt, the logits that predict the answer's two tokens."""

    def run(prompt, row):
        def replace(acts, hook):
            acts[0, 0] = row

        hooks = [] if row is None else [("blocks.0.hook_resid_post", replace)]
        return model.run_with_hooks(prompt.text + prompt.answer[0], fwd_hooks=hooks)[0, -2:]

    return torch.stack([torch.stack(list(map(run, PROMPTS, rows))) for rows in ([None] * 3, ROWS)])


@pytest.mark.parametrize("fast", [True, False])
def test_every_metric_equals_plain_hooks(model, fast, monkeypatch):
    monkeypatch.setattr(measurement, "_KL_PROMPTS", 2)
    logits = by_hooks(model)
    logprobs = logits.log_softmax(-1)
    answers = torch.cat([model.to_tokens(prompt.answer) for prompt in PROMPTS]).expand(2, -1, -1)
    own = logits.gather(-1, answers[..., None])[..., 0]
    for options, expected in (
        ({}, logprobs.gather(-1, answers[..., None]).sum((2, 3))),
        ({"metric": "kl"}, (logprobs[0].exp() * (logprobs[0] - logprobs)).sum((2, 3))),
        ({"metric": "kl", "at": "last"}, (logprobs[0].exp() * (logprobs[0] - logprobs))[:, :, 0].sum(2)),
        (
            {"metric": "logit-diff", "against": lambda p: p.answer[0] + "z"},
            own[..., 1] - logits[:, :, 1, model.to_single_token("z")],
        ),
        (
            {"metric": lambda logits, prompt: logits[1, 5].item() + len(prompt.text)},
            logits[:, :, 1, 5] + torch.tensor([3, 4, 2]),
        ),
    ):
        with interp.configure(fast=fast):
            result = measure(model, PROMPTS, VARIANTS, **options)
        assert result.tables["prompts"].value.tolist() == pytest.approx(expected.flatten().tolist(), abs=1e-3)
        assert result.table.value.tolist() == pytest.approx(expected.mean(1).tolist(), abs=1e-3)
        assert result.table.change.tolist() == pytest.approx((expected - expected[0]).mean(1).tolist(), abs=1e-3)
        assert (result.table.low <= result.table.value).all() and (result.table.value <= result.table.high).all()


def test_logits_see_edits_and_values_go_to_their_own_prompts(model):
    unedited, replaced = by_hooks(model)
    torch.testing.assert_close(interp.logits(model, PROMPTS), unedited[:, 0], atol=1e-4, rtol=1e-4)
    with apply(model, VARIANTS["replaced"]), interp.configure(memory=1):
        torch.testing.assert_close(interp.logits(model, PROMPTS, at="answer"), replaced[:, 1], atol=1e-4, rtol=1e-4)


def test_values_can_be_by_layer_by_position_and_by_head(model):
    def states(edit, **where):
        with apply(model, edit):
            return interp.capture(model, PROMPTS, **where).values

    others = interp.capture(model, PROMPTS[::-1], site="z", layers=[1, 3])
    expected = interp.capture(model, PROMPTS, site="z", layers=1).values.clone()
    expected[0, :, 2] = others.layer(1)[:, 2]
    torch.testing.assert_close(
        states(Replace(layers=None, site="z", values=others), site="z", layers=[1, 3]), others.values
    )
    torch.testing.assert_close(
        states(Replace(layers=1, site="z", heads=[2], values=others.layer(1)), site="z", layers=1), expected
    )

    by_position = Replace(layers=2, at=[0, -1], values=torch.stack([ROWS, -ROWS], dim=1))
    assert torch.equal(states(by_position, at=0, layers=2)[0], ROWS) and torch.equal(
        states(by_position, layers=2)[0], -ROWS
    )
    assert torch.equal(states(Replace(layers=2, at="prompt", values=ROWS), at=1, layers=2)[0], ROWS)


def test_accuracy_finds_the_planted_carry_and_has_an_interval_at_one(planted):
    variants = {(name, 2): Ablate(layers=2, kind="zero", subspace=getattr(planted, name)) for name in ("decoy", "real")}
    result = measure(
        planted.model, PROBLEMS[:60], variants, metric="accuracy", columns=["along", "layer"], template=TEMPLATE
    )
    decoy, real = result.table.itertuples()
    assert (decoy.along, decoy.layer, decoy.n, decoy.value) == ("decoy", 2, 60, 1) and 0.9 < decoy.low < 1
    assert (
        real.value == pytest.approx(1 - sum(problem.carry(0) for problem in PROBLEMS[:60]) / 60)
        and real.change_high < 0
    )


def test_a_result_saves_with_its_edits_and_its_figure(model, tmp_path):
    loaded = interp.Result.load(measure(model, PROMPTS, VARIANTS).save(tmp_path))
    assert loaded.table.variant.tolist() == ["none", "replaced"] and (tmp_path / "measure.png").exists()
    assert loaded.meta["variants"] == {"none": [], "replaced": ["Replace(layers=1, site='resid_post', at='x')"]}


def test_sources_run_once_for_all_the_variants(model, monkeypatch):
    sources = PROMPTS[1:] + PROMPTS[:1]
    variants = {(k, at): Replace(layers=k, at=at, source=sources) for k in (0, 1, 2) for at in ("x", "last")}
    alone = [measure(model, PROMPTS, {name: edit}).table.value.item() for name, edit in variants.items()]
    calls, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda *args, **kwargs: calls.append(1) or run(*args, **kwargs))
    assert measure(model, PROMPTS, variants).table.value.tolist() == pytest.approx(alone, abs=1e-4) and len(calls) == 2


def test_edits_in_force_act_before_each_variant(model):
    steer = Steer(layers=1, at="x", vector=ROWS[0])
    with apply(model, VARIANTS["replaced"]):
        nested = measure(model, PROMPTS, {"steered": steer}).table.value.item()
    assert nested == pytest.approx(measure(model, PROMPTS, {"both": [*VARIANTS["replaced"], steer]}).table.value.item())


def test_a_direction_is_not_measured_on_what_it_was_fitted_on(model):
    direction = fit_direction(interp.capture(model, PROBLEMS[:20], layers=1), lambda problem: problem.a % 2)
    with pytest.raises(InputError, match="was fitted on"):
        measure(model, PROBLEMS[:3], {"cut": Ablate(layers=1, subspace=direction)})


@pytest.mark.parametrize(
    ("variants", "options", "message"),
    [
        ([], {}, "must be a dict"),
        ({"none": None}, {}, "list of edits"),
        (VARIANTS, {"metric": "logprobs"}, "did you mean 'logprob'"),
        (VARIANTS, {"metric": "logit-diff"}, "against="),
        (VARIANTS, {"metric": "logit-diff", "against": ["z"]}, "1 answers, for 3"),
        (VARIANTS, {"metric": "logit-diff", "against": lambda prompt: prompt.answer}, "differ in no token"),
        (VARIANTS, {"at": "x"}, "takes no at="),
        (VARIANTS, {"metric": lambda logits, prompt: logits[0]}, "one number"),
        (VARIANTS, {"metric": lambda logits, prompt: None}, "one number"),
        (VARIANTS, {"metric": lambda logits, prompt: float("nan")}, "not nan"),
        ({1: []}, {"columns": ["value"]}, "another name"),
        ({(1, 2): []}, {"columns": ["layer"]}, "one part for each"),
        ({"few": Replace(layers=1, values=ROWS[:2])}, {}, "2 rows of values, and 3 prompts"),
        ({"narrow": Replace(layers=1, values=ROWS[:, :5])}, {}, r"must be \(32,\)"),
    ],
)
def test_bad_input_is_named(model, variants, options, message):
    with pytest.raises(InputError, match=message):
        measure(model, PROMPTS, variants, **options)


def test_one_tokens_state_is_not_spread_over_a_whole_number_unasked(model):
    problems = [Problem(123, 456)]
    edit = Replace(layers=1, at="b", values=interp.capture(model, problems, at="b"))
    with pytest.raises(InputError, match="several tokens"):
        measure(model, problems, {"same": edit})
    with pytest.raises(InputError, match="either a source or values"):
        Replace(layers=1)


def test_several_positions_are_matched_name_by_name_and_in_the_order_given(model):
    base = Prompt.from_tokens([5, 6, 7, 8], positions={"x": 1, "y": 2})
    source = Prompt.from_tokens([5, 20, 21, 8], positions={"y": 1, "x": 2})
    expected = interp.logits(model, [Prompt.from_tokens([5, 21, 20, 8])])
    for given in ({"source": source}, {"values": model.W_E[[20, 21]].detach()[None]}):
        with apply(model, Replace(layers=0, at=["y", "x"], **given)):
            torch.testing.assert_close(interp.logits(model, [base]), expected, atol=1e-4, rtol=1e-4)
    table = measure(
        model, [base], {3: []}, metric=lambda logits, _: logits[0, 9], at=["last", "x"], columns=["layer"]
    ).table
    assert table.value.item() == pytest.approx(interp.logits(model, [base])[0, 9].item(), abs=1e-4)
    assert table.layer.item() == 3


def test_activations_of_another_site_are_not_written_unasked(model):
    with pytest.raises(InputError, match="are of mlp_out"):
        measure(model, PROMPTS, {"same": Replace(layers=1, values=interp.capture(model, PROMPTS, site="mlp_out"))})
