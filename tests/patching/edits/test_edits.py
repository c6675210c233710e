import pytest
import torch
from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

import interp
from interp import InputError, Problem
from interp.patching import Ablate, Custom, Replace, Steer, apply

BASE, SOURCE, THIRD = Problem(123, 456), Problem(723, 156), Problem(301, 208)
TEXT = "Calculate: 123+456 = "
VECTOR = 3 * torch.randn(32, generator=torch.Generator().manual_seed(0))


def state(model, edits=(), prompt=BASE, layer=2, **where):
    if not edits:
        return interp.capture(model, [prompt], **where).layer(layer)[0]
    with apply(model, edits):
        return state(model, (), prompt, layer, **where)


def test_replacing_both_operands_at_the_embedding_is_running_the_source(model):
    with apply(model, Replace(layers=0, at=["a", "b"], source=SOURCE)):
        written, top = interp.generate(model, [BASE], max_tokens=4), interp.top_tokens(model, BASE)
    assert written == interp.generate(model, [SOURCE], max_tokens=4) != interp.generate(model, [BASE], max_tokens=4)
    assert top.table.id.tolist() == interp.top_tokens(model, SOURCE).table.id.tolist()
    assert top.meta["edits"] == ["Replace(layers=0, site='resid_post', at=['a', 'b'])"]


def test_each_kind_of_edit_writes_what_it_says(model):
    base, source, third = (state(model, prompt=p) for p in (BASE, SOURCE, THIRD))
    unit = VECTOR / VECTOR.norm()
    for edit, expected in [
        (Replace(layers=2, source={BASE: SOURCE}), source),
        (Replace(layers=2, source=[SOURCE], subspace=VECTOR), base + (source - base) @ unit * unit),
        (Ablate(layers=2, kind="zero", subspace=torch.stack([VECTOR, -VECTOR])), base - base @ unit * unit),
        (Ablate(layers=2, kind="mean", reference=[SOURCE, THIRD]), (source + third) / 2),
        (Ablate(layers=2, reference=[BASE, THIRD]), third),  # the default resamples, and never from itself
        (Steer(layers=2, vector=VECTOR, scale=-2), base - 2 * VECTOR),
        (Custom(layers=2, function=lambda acts, layer: acts.mul_(layer)), 2 * base),
    ]:
        torch.testing.assert_close(state(model, edit), expected, atol=1e-4, rtol=1e-4)


def test_edits_compose_in_order_and_nest(model):
    zero, steer = Ablate(layers=2, kind="zero"), Steer(layers=2, vector=VECTOR)
    assert torch.equal(state(model, [zero, steer]), VECTOR) and not state(model, [steer, zero]).any()
    with apply(model, zero):
        assert torch.equal(state(model, steer), VECTOR) and not state(model).any()


@pytest.mark.parametrize(("site", "unit"), [("z", "heads"), ("k", "heads"), ("post", "neurons")])
def test_only_the_named_units_change(model, site, unit):
    expected = state(model, site=site).clone()
    expected[1] = 0
    torch.testing.assert_close(
        state(model, Ablate(layers=2, site=site, kind="zero", **{unit: [1]}), site=site), expected
    )


def test_resampling_does_not_depend_on_the_batch(model):
    problems = interp.sample_problems(9)
    with apply(model, Ablate(layers=1, reference=problems)):
        forwards, alone = interp.capture(model, problems).values, interp.capture(model, problems[4:5]).values
    torch.testing.assert_close(forwards[:, 4:5], alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("at", ["last", "a.tens", "answer.tens", "all"])
@torch.no_grad()
def test_an_edit_acts_once_while_decoding_with_or_without_a_cache(model, at):
    where = {"last": [20], "a.tens": [12], "answer.tens": [21], "all": range(99)}[at]

    def hook(acts, hook):
        acts[:, [i for i in where if i < acts.shape[1]]] += VECTOR

    tokens = start = model.to_tokens(TEXT)
    for _ in range(5):
        logits = model.run_with_hooks(tokens, fwd_hooks=[("blocks.0.hook_resid_post", hook)])
        tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], dim=1)
    with apply(model, Steer(layers=1, at=at, vector=VECTOR)):
        assert interp.generate(model, [BASE], max_tokens=5) == [model.tokenizer.decode(tokens[0, 21:])]
        for cached in (True, False):
            options = {"max_new_tokens": 5, "do_sample": False, "use_past_kv_cache": cached, "verbose": False}
            assert torch.equal(model.generate(start, **options), tokens)
        cache = TransformerLensKeyValueCache.init_cache(model.cfg, "cpu", 1)
        steps = [model(part, past_kv_cache=cache) for part in tokens[:, :-1].split([21, 1, 1, 1, 1], dim=1)]
    torch.testing.assert_close(torch.cat(steps, dim=1), logits, atol=1e-4, rtol=1e-4)


def test_direct_calls_see_the_edits(model):
    with apply(model, Replace(layers=2, at="b.hundreds", source=SOURCE)):
        _, cache = model.run_with_cache(TEXT)
        with pytest.raises(InputError, match="padded batch"):
            model([TEXT, "1"])
    torch.testing.assert_close(cache["resid_post", 1][0, 15], state(model, prompt=SOURCE, at="b.hundreds"))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (Replace(layers=1, at="a", source=Problem(1, 2)), "do not align"),
        (Replace(layers=1, source=[SOURCE, THIRD]), "2 sources"),
        (Ablate(layers=1), "reference"),
        (Ablate(layers=1, site="k", heads=[2]), "0 to 1"),
        (Ablate(layers=1, heads=[0]), "no heads"),
        (Ablate(layers=1, site="pattern"), "not edited"),
        (Ablate(layers=1, subspace=torch.ones(5)), "length 32"),
        (Steer(layers=1, vector=torch.ones(1)), "shaped"),
        (Steer(layers=1, site="result", vector=VECTOR), "switched off"),
        (Custom(layers=1, function=lambda acts, layer: acts[0]), "shaped"),
    ],
)
def test_bad_edits_are_named(model, edit, message):
    with pytest.raises(InputError, match=message):
        state(model, edit)
