"""A tiny checkpoint of each family, loaded offline from a misleadingly named folder, against Hugging Face."""

import pytest
import tiny
import torch
from transformer_lens import HookedTransformer
from transformers import AutoTokenizer

import interp
from interp import Problem, patching

pytestmark = pytest.mark.parametrize("family", [*tiny.FAMILIES, "gptj"])

TEMPLATE = "Sum: {a}+{b}="
OPTIONS = {"template": TEMPLATE, "min_gap": 0}
PROBLEMS = [Problem(1, 2), Problem(123456, 654321), Problem(123, 456), Problem(123, 457)]


@pytest.fixture
def hf(checkpoint, family):
    return tiny.hugging_face(checkpoint(family))


@pytest.fixture
def ids(checkpoint, family):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint(family))
    return lambda problem: tokenizer.encode(TEMPLATE.format(a=problem.a, b=problem.b))


def test_states(load, checkpoint, family, hf, ids):
    expected = torch.stack([tiny.hidden_states(hf, ids(p))[:, -1] for p in PROBLEMS], dim=1)
    assert type(load(family)) is HookedTransformer
    for fast in (True, False):
        with interp.configure(fast=fast):
            assert (
                tiny.relative_error(interp.capture(load(family), PROBLEMS, template=TEMPLATE).values, expected) < 1e-4
            )
    half = interp.capture(interp.load_model(checkpoint(family), dtype="bfloat16"), PROBLEMS, template=TEMPLATE).values
    assert half.dtype == torch.float32
    assert 1e-4 < tiny.relative_error(half, expected) < 0.1


@torch.no_grad()
def test_lens(load, family, hf, ids):
    model, tokens = load(family), ids(PROBLEMS[2])
    table = interp.top_tokens(model, PROBLEMS[2], template=TEMPLATE).table
    blocks = blocks_of(hf)
    for layer, state in enumerate(tiny.hidden_states(hf, tokens)):
        with blocks[-1].register_forward_hook(lambda _, __, out, state=state: with_stream(out, state[None])):
            expected = hf(torch.tensor([tokens])).logits[0, -1].softmax(-1).topk(5)
        assert table[table.layer == layer].id.tolist() == expected.indices.tolist()
        assert table[table.layer == layer].probability.tolist() == pytest.approx(expected.values.tolist(), rel=1e-3)


@torch.no_grad()
def test_patching(load, family, hf, ids):
    model, base, source = load(family), Problem(123, 456), Problem(723, 156)
    gold = [interp.tokens(model, p, template=TEMPLATE).query("part == 'answer'").id.iloc[0] for p in (base, source)]

    def gap(problem):
        logits = hf(torch.tensor([ids(problem)])).logits[0, -1]
        return float(logits[gold[1]] - logits[gold[0]])

    position = interp.tokens(model, base, template=TEMPLATE).query("label == 'op'").position.item()
    mixed = tiny.hidden_states(hf, ids(base))[1]
    mixed[position] = tiny.hidden_states(hf, ids(source))[1, position]
    with blocks_of(hf)[0].register_forward_hook(lambda _, __, out: with_stream(out, mixed[None])):
        patched = gap(base)
    expected = (patched - gap(base)) / (gap(source) - gap(base))
    rounding = 2e-5 / abs(gap(source) - gap(base))  # a random model's gap can be small enough to magnify float32's
    for fast in (True, False):
        with interp.configure(fast=fast):
            table = patching.sweep(model, [(base, source)], layers=[1, 2], at=["op", "last"], **OPTIONS).table
        assert table.query("layer == 1 and position == 'op'").effect.item() == pytest.approx(
            expected, abs=max(2e-4, rounding)
        )


def test_decoding(load, family, hf, ids):
    model, expected = load(family), []
    for problem in PROBLEMS:
        tokens = hf.generate(torch.tensor([ids(problem)]), max_new_tokens=6, do_sample=False, pad_token_id=1)[0]
        texts = (model.tokenizer.decode([t for t in some if t != 1]) for some in (tokens.tolist(), ids(problem)))
        expected.append(next(texts).removeprefix(next(texts)))
    assert interp.generate(model, PROBLEMS, max_tokens=6, template=TEMPLATE) == expected


def blocks_of(hf):
    return hf.base_model.h if hasattr(hf.base_model, "h") else hf.base_model.layers


def with_stream(output, stream):
    return (stream, *output[1:]) if isinstance(output, tuple) else stream
