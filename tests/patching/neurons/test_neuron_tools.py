"""The neuron tools against plain hooks on tiny models, and on a planted one."""

import planted_neurons as planted
import pytest
import torch
from transformer_lens import HookedTransformer, HookedTransformerConfig

import interp
from interp import InputError, Problem, Prompt, patching

PROBLEMS = interp.sample_problems(20, answer_digits=3)
OTHERS = interp.sample_problems(12, answer_digits=3, seed=1)


def ids(model, prompt):
    return torch.tensor([interp.tokens(model, prompt).id.tolist()])


def hooked_logits(model, prompt, layer, change):
    """The logits that predict a three-token answer, with the neurons changed at the prompt's last token."""

    def hook(acts, hook):
        return torch.cat([acts[:, :-4], change(acts[0, -4])[None, None], acts[:, -3:]], dim=1)

    with model.hooks([(f"blocks.{layer - 1}.mlp.hook_post", hook)]):
        return model(ids(model, prompt))[0, -4:-1]


def log_odds(logits, answer):
    p = logits.double().softmax(-1)[range(3), answer]
    return (p / (1 - p)).log().sum()


@pytest.mark.parametrize("fast", [True, False])
def test_effects_and_estimates_are_those_of_plain_hooks(model, fast):
    with interp.configure(fast=fast):
        table = patching.top_neurons(model, PROBLEMS, at="last", kind="mean", top=3).table
    means = interp.capture(model, PROBLEMS, at="last", site="post").values.mean(1)
    estimates, effects = torch.zeros(3, 20, 48), torch.zeros(3, 20, dtype=torch.float64)
    for p, problem in enumerate(PROBLEMS):
        answer = ids(model, problem)[0, -3:]

        def score(layer, shares, problem=problem, answer=answer):
            return log_odds(hooked_logits(model, problem, layer, lambda x: x + shares * (means[layer - 1] - x)), answer)

        with torch.enable_grad():
            for layer in (1, 2, 3):
                shares = torch.zeros(48, requires_grad=True)
                estimates[layer - 1, p] = -torch.autograd.grad(score(layer, shares), shares)[0]
        for i, row in enumerate(table.itertuples()):
            effects[i, p] = (score(1, torch.zeros(48)) - score(row.layer, torch.eye(48)[row.neuron])).detach()
    assert table.effect.tolist() == pytest.approx(effects.mean(1).tolist(), abs=1e-4)
    assert sorted(table.magnitude) == pytest.approx(sorted(estimates.abs().mean(1).flatten().tolist())[-3:], abs=1e-4)
    own = estimates.mean(1)[table.layer.to_numpy() - 1, table.neuron.to_numpy().copy()]
    assert table.estimate.tolist() == pytest.approx(own.tolist(), abs=1e-4)


def test_a_neuron_whose_estimates_cancel_is_found_and_one_that_nothing_reads_is_not():
    """The true answer is at the peak of the size's parabola, so too much and too little do equal harm."""
    train, test = interp.split_problems(interp.sample_problems(160, answer_digits=3), test_share=0.5)
    table = patching.top_neurons(planted.adder(), train, test=test, top=30, kind="mean", template="{a}+{b}=").table
    assert set(table.neuron[:4]) == set(planted.SIZE_NEURONS) and table.confirmed[:4].all()
    assert set(table.neuron[table.confirmed]) <= {*planted.SIZE_NEURONS, *planted.DIGIT_NEURONS}


def test_any_task_and_metric_and_a_bridge_give_the_same_neurons(load, bridge):
    prompts = [f"The {animal} sat" for animal in ("cat", "dog", "owl", "eel")]
    options = {"metric": lambda logits, prompt: logits[0, 5] - logits[0, 9], "top": 4, "at": ["last", -2]}
    ours, theirs = (patching.top_neurons(get("qwen3"), prompts, **options).table for get in (load, bridge))
    assert ours.name.tolist() == theirs.name.tolist() and ours.effect.tolist() == pytest.approx(theirs.effect, abs=1e-4)


def test_neurons_chosen_and_scored_on_the_same_prompts_get_wider_intervals(model):
    result = patching.top_neurons(model, PROBLEMS, top=1)
    plain = interp.intervals.mean("effect", result.tables["prompts"].effect)
    assert result.table.low[0] < plain["low"] and result.table.effect[0] == pytest.approx(plain["effect"])
    with pytest.raises(InputError, match="both prompts and test"):
        patching.top_neurons(model, PROBLEMS, test=PROBLEMS[:2])


def test_a_group_is_the_plain_ablation_of_its_neurons(model):
    options = {"metric": "logprob", "kind": "mean", "reference": OTHERS}
    row = patching.ablate_neurons(model, PROBLEMS, {"own": [(2, 5), (2, 7)]}, at="last", **options).table.iloc[0]
    mean = interp.capture(model, OTHERS, at="last", site="post").layer(2).mean(0)
    mask = torch.eye(48)[[5, 7]].sum(0).bool()
    with torch.no_grad():
        logits = [hooked_logits(model, p, 2, lambda x: mean.where(mask, x)).log_softmax(-1) for p in PROBLEMS]
    logprobs = [float(own[range(3), ids(model, p)[0, -3:]].sum()) for p, own in zip(PROBLEMS, logits, strict=True)]
    assert (row["size"], row.value) == (2, pytest.approx(sum(logprobs) / 20, abs=1e-4))


@pytest.mark.parametrize("kind", ["resample", "mean", "zero"])
def test_controls_move_the_mlps_output_as_far_through_other_neurons(model, kind):
    seen = []
    hooks = [
        ("blocks.1.hook_mlp_out", lambda acts, hook: seen.append(acts[0, -3].clone())),
    ]
    options = {"at": "last", "metric": "logprob", "kind": kind, "reference": OTHERS, "draws": 2}
    with model.hooks(hooks):
        patching.ablate_neurons(
            model, PROBLEMS[:1], {"own": [(2, 5), (2, 7)]}, spare=[(2, n) for n in range(40)], **options
        )
    *edited, unedited = seen[-5:]
    changes = torch.stack(edited) - unedited
    assert changes.norm(dim=1).tolist() == pytest.approx([float(changes[0].norm())] * 4, rel=1e-3)
    weights = model.blocks[1].mlp.W_out.detach()
    for change, allowed in zip(changes, [[5, 7], *[list(range(40, 48))] * 3], strict=True):
        fit = torch.linalg.lstsq(weights[allowed].T, change[:, None]).solution[:, 0]
        assert (fit @ weights[allowed] - change).norm() < 1e-3 * change.norm() and (fit.abs() > 1e-3).sum() == 2


def test_a_group_with_no_other_neuron_to_draw_says_so(model):
    with pytest.warns(interp.InterpWarning, match="no control"):
        table = patching.ablate_neurons(model, PROBLEMS, {"all": [(1, n) for n in range(48)]}).table
    assert table.matched.isna().all() and table.next_largest.isna().all()


def test_captured_neurons_are_those_of_a_whole_capture(model):
    found = interp.capture_neurons(model, PROBLEMS, [(3, 7, "answer.tens"), (1, 0), (3, 7, "a")], at="b")
    whole = interp.capture_each(model, PROBLEMS, ["answer.tens", "b", "a"], site="post")
    expected = [whole["answer.tens"].layer(3)[:, 7], whole["b"].layer(1)[:, 0], whole["a"].layer(3)[:, 7]]
    torch.testing.assert_close(found, torch.stack(expected, dim=1))


def test_a_neurons_size_is_the_spread_of_its_output(model):
    table = interp.neuron_sizes(model, PROBLEMS, at=["b", -1], layers=[1, 3])
    assert len(table) == 4 * model.cfg.d_mlp and table["size"].is_monotonic_decreasing
    for at in ("b", -1):
        outputs = interp.capture(model, PROBLEMS, at=at, site="post").layer(3)[..., None] * model.W_out[2]
        own = table[(table.layer == 3) & (table.position == at)].sort_values("neuron")
        assert own["size"].tolist() == pytest.approx(outputs.var(0).sum(1).sqrt().tolist(), rel=1e-3)
    with pytest.raises(InputError, match="at least two prompts"):
        interp.neuron_sizes(model, PROBLEMS[:1])


def test_a_grid_has_each_cells_activation_and_may_have_holes():
    def cell(a, b):
        return Problem(a, b) if (a, b) != (101, 200) else None

    result = interp.neuron_grid(planted.adder(), [(3, 4)], cell, range(100, 110), [203, 200], template="{a}+{b}=")
    assert len(result.table) == 19 and result.table.query("activation == 1")[["x", "y"]].values.tolist() == [
        [101, 203],
        [104, 200],
    ]
    cells = result.plot().axes[0].images[0].get_array()
    assert cells[1, 1] == cells[0, 4] == 1 and cells.mask[0, 1]


def test_a_grid_takes_words(model):
    result = interp.neuron_grid(model, [(2, 1)], lambda x, y: Prompt(f"$ {x} and {y}"), ["$a$", "b"], ["c", "d"])
    assert result.table.activation[1] == pytest.approx(
        float(interp.capture_neurons(model, ["$ $a$ and d"], [(2, 1)])), abs=1e-6
    )
    assert [label.get_text() for label in result.plot().axes[0].get_xticklabels()] == ["$a$", "b"]


@pytest.mark.parametrize(
    ("neurons", "message"),
    [
        ([(0, 1)], "layers 1 to 3"),
        ([(1, 48)], "0 to 47"),
        (["5"], "a neuron is"),
        ([], "empty"),
        ([(1, 2, 3, 4)], "is"),
    ],
)
def test_a_neuron_that_the_model_lacks_is_refused(model, neurons, message):
    with pytest.raises(InputError, match=message):
        interp.capture_neurons(model, PROBLEMS, neurons)


@pytest.mark.parametrize("kind", ["resample", "zero"])
def test_a_control_acts_wherever_its_group_does_though_most_relus_are_silent(kind):
    shape = {"n_layers": 2, "d_model": 16, "n_heads": 2, "d_head": 8, "d_mlp": 64, "n_ctx": 4, "d_vocab": 50}
    model = HookedTransformer(HookedTransformerConfig(**shape, act_fn="relu", device="cpu", seed=0))
    prompts = [Prompt.from_tokens([3, token], answer=[1]) for token in range(40)]
    runs = patching.ablate_neurons(model, prompts, {"own": [(2, 5)]}, kind=kind, metric="logprob").tables["prompts"]
    unedited = patching.measure(model, prompts, {"none": []}).tables["prompts"].value
    moved = runs.pivot(index="prompt", columns=["run", "draw"], values="value").sub(unedited, axis=0).abs() > 1e-6
    assert 5 < moved["value", 1].sum() < 40 and moved.eq(moved["value", 1], axis=0).all(axis=None)
