"""Nothing leaks: between studies, between threads, or from the mode that the caller is in."""

import contextvars
import copy
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier

import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from transformer_lens import HookedTransformer, HookedTransformerConfig
from transformer_lens.hook_points import HookPoint
from transformers import DynamicCache

import interp
from interp import InputError, InterpWarning, ModelError, Problem, Prompt, patching

SMALL = interp.Settings(n=12, layers=[3], template="{a}+{b}=")
PROBLEMS = interp.sample_problems(40, answer_digits=3)
PAIR = Problem(123, 156), Problem(723, 151)
SILENCE = patching.Ablate(kind="zero", site="mlp_out", layers=1, at="all")
NOTHING = interp.Result("own", pd.DataFrame({"value": [1]}))


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(interp.Result, "plot", lambda self, name: Figure((1, 1)))


@pytest.fixture
def own(model):
    return copy.deepcopy(model)


def probability(model, settings=SMALL):
    return interp.run_study("lens", model, settings).table.probability.item()


def zero_a_weight(model):
    model.blocks[0].mlp.W_out.data.zero_()


def add_a_hook(model):
    model.add_hook("blocks.0.hook_mlp_out", lambda acts, hook: 0 * acts)


def replace_a_method(model):
    model.blocks[0].mlp.forward = torch.zeros_like


def replace_an_activation(model):
    model.blocks[0].mlp.act_fn = torch.zeros_like


def set_a_number(model):
    model.ln_final.eps = 100


CHANGES = [zero_a_weight, add_a_hook, replace_a_method, replace_an_activation]


@pytest.mark.parametrize("change", [None, *CHANGES])
def test_a_study_under_an_edit_gets_no_result_or_cache_entry_made_without_it(own, model, tmp_path, change):
    def edited(model, settings):
        if change:
            change(model)
            return interp.run_study("lens", model, settings)
        with patching.apply(model, SILENCE):
            return interp.run_study("lens", model, settings)

    interp.capture(own, PROBLEMS, cache=tmp_path / "cache")
    plain, found = (
        r.table.probability.item() for r in interp.run(["lens", edited], [own], SMALL, out=tmp_path).results
    )
    with patching.apply(model, SILENCE):
        assert found == pytest.approx(probability(model), rel=1e-3) != plain
        expected = interp.capture(model, PROBLEMS).values
    if change:
        torch.testing.assert_close(interp.capture(own, PROBLEMS, cache=tmp_path / "cache").values, expected)


@pytest.mark.parametrize("change", [*CHANGES[:3], set_a_number])
def test_a_study_that_changes_the_model_cannot_spoil_the_next(checkpoint, model, own, tmp_path, change):
    def careless(model, settings):
        change(model)
        return NOTHING

    by_name = interp.run([careless, "lens"], [checkpoint("qwen3")], SMALL, out=tmp_path / "a", device="cpu")
    assert by_name.results[1].table.probability.item() == probability(model)
    loaded = interp.run([careless, "lens"], [own], SMALL, out=tmp_path / "b")
    assert len(loaded.results) == 1 and "careless changed the model" in loaded.failures[0].message


def test_a_source_is_run_again_once_the_model_has_changed(own):
    with patching.apply(own, patching.Replace(layers=3, source=PAIR[1])):
        interp.logits(own, PAIR[:1])
        own.blocks[0].mlp.W_out.data[5, 7] += 3
        found = interp.logits(own, PAIR[:1])
    torch.testing.assert_close(found, interp.logits(own, PAIR[1:]))


def test_the_cache_sees_a_whole_number_set_on_a_module(own, tmp_path):
    for scale in (1, 4):
        own.blocks[0].attn.attn_scale = scale
        assert torch.equal(interp.capture(own, PAIR, cache=tmp_path).values, interp.capture(own, PAIR).values)


def test_threads_can_load_models(checkpoint):
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(partial(interp.load_model, device="cpu"), [checkpoint("qwen2.5")] * 6)
    assert all(torch.equal(other.W_U, first.W_E.T) for other in others)


def test_an_edited_table_still_guards_its_settings(model, tmp_path):
    interp.run(["lens"], [model], SMALL, out=tmp_path)
    (path,) = tmp_path.glob("*/lens.csv")
    pd.read_csv(path).assign(remark="mine").to_csv(path, index=False)
    with pytest.warns(InterpWarning, match="has changed|is kept"):
        with pytest.raises(InputError, match="other settings"):
            interp.run(["lens"], [model], interp.Settings(n=13), out=tmp_path)
        interp.run(["lens"], [model], SMALL, out=tmp_path)
    assert pd.read_csv(path.with_name("lens (edited).csv")).remark.tolist() == ["mine"]


@torch.no_grad()
def test_threads_take_turns(model):
    def work(i):
        if i % 2:
            return model(f"{i}+{i}=")
        acts = interp.capture(model, PROBLEMS[i:])
        assert not acts.meta["foreign_hooks"]
        return acts.values

    expected, interval = list(map(work, range(16))), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            torch.testing.assert_close(list(pool.map(work, range(16))), expected)
    finally:
        sys.setswitchinterval(interval)


def test_a_thread_shares_the_edits_in_force_or_is_refused(model):
    with patching.apply(model, SILENCE), ThreadPoolExecutor(1) as pool:
        shared = pool.submit(contextvars.copy_context().run, interp.logits, model, PAIR).result()
        assert torch.equal(shared, interp.logits(model, PAIR))
        for call in (lambda: interp.logits(model, PAIR), lambda: model("1+2")):
            with pytest.raises(InputError, match="another thread has edits"):
                pool.submit(call).result()


def test_studies_in_threads_each_record_their_own_warnings(model):
    together = Barrier(2)

    def warned(model, settings):
        together.wait()
        warnings.warn(f"seed {settings.seed}", InterpWarning, stacklevel=1)
        together.wait()
        return NOTHING

    with warnings.catch_warnings(record=True, action="always"), ThreadPoolExecutor(2) as pool:
        before = warnings.showwarning
        results = list(pool.map(lambda seed: interp.run_study(warned, model, interp.Settings(seed=seed)), (1, 2)))
        assert warnings.showwarning is before
    assert [result.meta["warnings"] for result in results] == [["seed 1"], ["seed 2"]]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradient_methods_work_with_gradients_off(checkpoint, model, mode):
    carry = interp.Feature.carry("ones")

    def results(model):
        acts = interp.capture(model, PROBLEMS, layers=1)
        with patching.apply(model, patching.Ablate(layers=2, kind="zero", subspace=acts.values[0, :2])):
            screen = patching.attribute(model, [PAIR], min_gap=0, top=1).tables["screen"]
        das, _ = patching.fit_das(model, interp.feature_pairs(PROBLEMS, carry, 4), carry, layers=2, steps=2)
        return screen.estimate.tolist(), das.basis, interp.train_probe(acts, carry.value, recipe="paper").weight

    with mode():
        found = results(interp.load_model(checkpoint("qwen3"), device="cpu"))
        assert not torch.is_grad_enabled()
    torch.testing.assert_close(found, results(model))


@pytest.mark.parametrize(
    ("text", "at", "expected"),
    [
        ("Calculate: 12+34 = 46\nCalculate: 278+145 = ", "last", -1),
        ("Calculate: 12+34 = 46\nCalculate: 278+145 = ", "a.ones", -8),
        ("Calculate: 12+34 = 46\nAnd what is 5+6?", "last", -1),
        ("Calculate: 278+145 = 42", "last", -3),  # the answer is being fed in
    ],
)
@torch.no_grad()
def test_a_direct_call_is_edited_in_its_last_problem(model, text, at, expected):
    plain = model(text)[0]
    with patching.apply(model, patching.Steer(layers=3, at=at, vector=torch.arange(32.0))):
        moved = (model(text)[0] - plain).abs().amax(-1) > 1e-4
    assert moved.nonzero().flatten().tolist() == [len(plain) + expected]


@pytest.mark.parametrize(
    ("text", "at"),
    [("Calculate: 12+34 = 46\nCalculate: 278 + 145 =", "a"), ("user: Calculate: 12+34 = \nassistant:", "answer")],
)
def test_a_name_that_would_land_on_other_tokens_is_refused(model, text, at):
    with (
        patching.apply(model, patching.Steer(layers=1, at=at, vector=torch.ones(32))),
        pytest.raises(InputError, match="unknown position"),
    ):
        model(text)


@pytest.mark.parametrize("cached", [True, False])
def test_streamed_generation_is_edited_once(model, cached):
    greedy = {"max_new_tokens": 5, "do_sample": False, "verbose": False, "use_past_kv_cache": cached}
    tokens = model.to_tokens("1+2=")
    with patching.apply(model, patching.Steer(layers=3, at="last", vector=100 * torch.arange(32.0))):
        streamed = torch.cat(list(model.generate_stream(tokens, max_tokens_per_yield=2, **greedy)), dim=1)
        assert torch.equal(streamed, model.generate(tokens, **greedy))
    assert not torch.equal(streamed, model.generate(tokens, **greedy))


def test_generation_that_would_miss_the_edits_is_refused(checkpoint):
    with pytest.warns(InterpWarning, match="TransformerBridge"):
        bridge = interp.load_model(checkpoint("biased-llama"), device="cpu")
    with patching.apply(bridge, SILENCE), pytest.raises(InputError, match="a Bridge's own hf_generate"):
        bridge.hf_generate("1+2=")
    for name in ("cache", "past_key_values"):  # transformers has had both
        with patching.apply(bridge, SILENCE), pytest.raises(InputError, match="a Bridge's key-value cache"):
            bridge("1+2=", **{name: DynamicCache()})


def test_a_block_that_runs_twice_is_not_read_at_the_wrong_layer(own):
    own.blocks[2] = own.blocks[1]
    with interp.configure(fast=False), pytest.raises(ModelError, match="one block as several layers"):
        interp.capture(own, PAIR, layers=2)


class Dictionary(torch.nn.Module):
    """Stands where a hook point stood, as a sparse autoencoder does."""

    def __init__(self):
        super().__init__()
        self.hook_output = HookPoint()

    def forward(self, acts):
        return self.hook_output(acts.relu())


@pytest.mark.parametrize("point", ["hook_resid_pre", "hook_resid_post", "hook_mlp_out", "attn.hook_z"])
@torch.no_grad()
def test_a_module_spliced_in_for_a_hook_point_is_that_site(own, model, point):
    own.set_submodule(f"blocks.1.{point}", Dictionary())
    own.setup()
    site = point.rpartition("hook_")[2]
    with patching.apply(model, patching.Custom(site=site, layers=2, at="all", function=lambda acts, _: acts.relu())):
        expected = [interp.capture(model, PAIR, site=one).values for one in (site, "resid_post")]
    torch.testing.assert_close([interp.capture(own, PAIR, site=one).values for one in (site, "resid_post")], expected)
    with patching.apply(own, patching.Ablate(site=site, layers=2, at="all", kind="zero")):
        assert not interp.capture(own, PAIR, site=site, layers=2).values.any()


def test_an_edit_that_would_never_act_is_refused(own):
    replace_a_method(own)
    with pytest.raises(ModelError, match="never runs the site post at layer 1"):
        patching.measure(own, PAIR, {"zero": patching.Ablate(site="post", layers=1, kind="zero")})


def test_a_site_that_a_model_lacks_is_refused():
    cfg = HookedTransformerConfig(n_layers=2, d_model=16, d_head=8, n_ctx=8, d_vocab=9, attn_only=True, device="cpu")
    toy, refusal = HookedTransformer(cfg), "attention-only HookedTransformer has no site mlp_out"
    with pytest.raises(InputError, match=refusal):
        interp.capture(toy, [Prompt.from_tokens([1])], site="mlp_out")
    with pytest.raises(InputError, match=refusal), patching.apply(toy, SILENCE):
        pass


def test_a_model_that_does_more_to_its_logits_is_refused_and_its_hooks_see_no_trial(own):
    seen, forward = [], own.forward
    own.forward = lambda *args, **kwargs: None if (logits := forward(*args, **kwargs)) is None else logits / 2
    own.add_hook("blocks.0.hook_resid_post", lambda acts, hook: seen.append(acts.shape[:2]))
    with pytest.raises(ModelError, match=r"lens is 100\.0% away"):
        interp.logits(own, ["1+2"])
    interp.capture(own, ["1+2"])
    assert seen == [(1, 3)]
