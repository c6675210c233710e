"""Prompts of any task, as text and as bare tokens, through every part of the toolkit."""

import numpy as np
import pytest
import torch
from planted import PROBLEMS, TEMPLATE
from transformer_lens import HookedTransformer, HookedTransformerConfig

import interp
from interp import Feature, InputError, ModelError, Problem, Prompt, patching

TOKENS = [
    Prompt.from_tokens([a, b, 13], answer=[(a + b) % 13], positions={"b": 1}) for a in range(13) for b in range(13)
]
TOKEN_PAIRS = list(zip(TOKENS[:6], TOKENS[20:26], strict=True))


@pytest.fixture(scope="module", params=[{"act_fn": "relu"}, {"attn_only": True, "normalization_type": None}])
def toy(request):
    """No tokenizer, no room for the answer, and fewer logits than tokens, as in modular addition."""
    shape = {"n_layers": 2, "d_model": 16, "d_head": 4, "n_ctx": 3, "d_vocab": 14, "d_vocab_out": 13}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return HookedTransformer(HookedTransformerConfig(**shape, **request.param, initializer_range=0.5, device="cpu"))


def ids(prompts):
    return torch.tensor([prompt.tokens for prompt in prompts])


def test_the_ways_to_name_parts_agree():
    by_offset = Prompt("Ann met Bob", {"first": (0, 3), "second": (8, 11)}, answer=" there")
    assert by_offset == Prompt("Ann met Bob", spans={"first": "Ann", "second": "Bob"}, answer=" there")
    assert by_offset == Prompt.from_template("{first} met {second}", {"first": "Ann", "second": "Bob"}, answer=" there")
    assert by_offset.part("second") == "Bob" and len({by_offset, eval(repr(by_offset))}) == 1
    from_tensor = Prompt.from_tokens(torch.tensor([9, 3, 13]), answer=torch.tensor(12), positions={"b": np.int64(-2)})
    assert from_tensor == TOKENS[9 * 13 + 3] and from_tensor.part("b") == (3,)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Prompt("a b a", {"x": "a"}), "more than once"),
        (lambda: Prompt("aaa", {"x": "aa"}), "more than once"),
        (lambda: Prompt("a", {"x": "b"}), "is not in"),
        (lambda: Prompt("a", {"x": 0}), "start, end"),
        (lambda: Prompt("a b", {"answer": (0, 1)}, answer="c"), "is taken"),
        (lambda: Prompt("a b", {"x": (-1, 3)}), "from the start"),
        (lambda: Prompt("When", " Mary"), "goes in answer="),
        (lambda: Prompt("2+2=", answer=4), "text such as"),
        (lambda: Prompt("a", answer=""), "empty"),
        (lambda: Prompt("a", group=object()), "a group must be"),
        (lambda: Prompt([1, 2]), "from_tokens"),
        (lambda: Prompt.from_tokens([]), "empty"),
        (lambda: Prompt.from_tokens([[1, 2]]), "one list"),
        (lambda: Prompt.from_tokens([1.5]), "one list"),
        (lambda: Prompt.from_tokens([1], answer="2"), "as token ids"),
        (lambda: Prompt.from_tokens([1, 2], positions={"x": 2}), "0 to 1"),
        (lambda: Prompt.from_template("{nam}", {"name": 1}), "did you mean 'name'"),
    ],
)
def test_a_bad_prompt_is_named(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_what_a_toy_cannot_read_is_named(toy):
    with pytest.raises(ModelError, match="from_tokens"):
        interp.capture(toy, ["1+2"])
    for prompt, message in (
        (Prompt.from_tokens([14]), "vocabulary of 14"),
        (Prompt.from_tokens([1], answer=13), "vocabulary of 13"),
        (Prompt.from_tokens([1] * 4), "context holds 3"),
        ([1, 2], "from_tokens"),
    ):
        with pytest.raises(InputError, match=message):
            interp.capture(toy, [prompt])
    for call in (interp.solves, interp.logit_lens, patching.ablate):
        with pytest.raises(InputError, match="needs answers"):
            call(toy, [Prompt.from_tokens([1])])


def test_tokens_are_fed_as_they_are(load):
    model, prompt = load("llama3"), Prompt.from_tokens([5, 6])  # its tokenizer adds BOS to text
    assert interp.tokens(model, prompt).id.tolist() == [5, 6]
    with pytest.raises(InputError, match="fed as they are"):
        interp.capture(model, [prompt], bos=True)


@pytest.mark.parametrize("fast", [True, False])
@torch.no_grad()
def test_a_toy_is_read_as_transformer_lens_reads_it(toy, fast):
    logits, cache = toy.run_with_cache(ids(TOKENS))
    chosen = logits[:, -1].argmax(-1)
    right = chosen == torch.tensor([prompt.answer[0] for prompt in TOKENS])
    with interp.configure(fast=fast):
        torch.testing.assert_close(interp.logits(toy, TOKENS, at="b"), logits[:, 1], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(
            interp.capture(toy, TOKENS).layer(2), cache["resid_post", 1][:, -1], atol=1e-4, rtol=1e-4
        )
        assert interp.solves(toy, TOKENS) == right.tolist() and right.any()
        assert interp.generate(toy, TOKENS) == chosen[:, None].tolist()
        assert interp.logit_lens(toy, TOKENS).table.top1.iloc[-1] == pytest.approx(right.float().mean())
        assert interp.top_tokens(toy, TOKENS[0], k=1).table.token.iloc[-1] == str(int(chosen[0]))
        assert patching.ablate(toy, TOKENS, layers=1).table.baseline.item() == pytest.approx(right.float().mean())


@torch.no_grad()
def test_a_toys_sweep_equals_plain_hooks_and_is_labelled_by_position(toy):
    bases, sources = (ids(side) for side in zip(*TOKEN_PAIRS, strict=True))
    answers = torch.tensor([[prompt.answer[0] for prompt in pair] for pair in TOKEN_PAIRS])
    given = toy.run_with_cache(sources)[1]

    def gaps(tokens, hooks=()):
        return toy.run_with_hooks(tokens, fwd_hooks=list(hooks))[:, -1].gather(1, answers).diff()

    table = patching.sweep(toy, TOKEN_PAIRS, layers=1, min_gap=0).table
    assert table.position.tolist() == ["position 0", "b", "last"] and set(table.n) == {6}
    for position, effect in enumerate(table.effect):

        def patch(acts, hook, position=position):
            acts[:, position] = given[hook.name][:, position]

        moved = gaps(bases, [("blocks.0.hook_resid_post", patch)]) - gaps(bases)
        assert effect == pytest.approx(float((moved / (gaps(sources) - gaps(bases))).mean()), abs=1e-3)
    exact = patching.sweep(toy, TOKEN_PAIRS, site="z", min_gap=0).table.effect
    assert sorted(patching.attribute(toy, TOKEN_PAIRS, min_gap=0).table.effect) == pytest.approx(
        sorted(exact), abs=1e-4
    )


@torch.no_grad()
def test_a_toys_direct_calls_see_edits_and_its_study_is_saved(toy, tmp_path):
    with patching.apply(toy, patching.Replace(layers=0, at=[0, 1], source=TOKENS[30])):
        torch.testing.assert_close(toy(ids(TOKENS[:1]))[:, -1], interp.logits(toy, TOKENS[:1]), atol=1e-4, rtol=1e-4)
        edited = interp.logits(toy, TOKENS[:1])
    torch.testing.assert_close(edited, interp.logits(toy, TOKENS[30:31]), atol=1e-4, rtol=1e-4)

    def parity(model, settings):
        return interp.fit_probes(interp.capture(model, TOKENS, at="b", layers=0), lambda prompt: prompt.tokens[1] % 2)

    (result,) = interp.run([parity], [toy], out=tmp_path).results
    assert result.table.accuracy.item() == 1 and result.table.operands.isna().all()


def test_a_group_stays_on_one_side_of_every_split(tmp_path):
    prompts = [Prompt(f"{i} {j}", group={f"name {i}", "x"}) for i in range(60) for j in range(4)]
    train, test = interp.split_prompts(prompts)
    assert len(test) == 48 and not {prompt.group for prompt in train} & {prompt.group for prompt in test}

    values = torch.randn(1, 60, 200, generator=torch.Generator().manual_seed(0)).repeat_interleave(4, dim=1)
    labels = [i // 4 % 2 for i in range(240)]  # they can be told only by remembering the group
    grouped = interp.Activations(values, (0,), tuple(prompts), {})
    assert (
        interp.fit_probes(grouped, labels).table.accuracy.item()
        < 0.7
        < interp.fit_probes(values, labels).table.accuracy.item()
    )

    direction = patching.fit_direction(grouped.select(train), lambda prompt: prompt.text[-1])
    loaded = patching.Direction.load(direction.save(tmp_path / "direction"))
    assert loaded.fitted_on == {prompt.group for prompt in train}
    loaded.check_unseen(test)
    with pytest.raises(InputError, match="was fitted on the group"):
        loaded.check_unseen([Prompt("new text", group=train[0].group)])


@pytest.mark.parametrize("chat", [False, True])
def test_a_problem_is_one_way_to_make_a_prompt(model, chat):
    problems, template = [Problem(123, 456), Problem(723, 156)], "{a} + {b} ="
    prompts = [problem.prompt(template) for problem in problems]
    for call in (
        lambda some, **format: interp.tokens(model, some[0], **format),
        lambda some, **format: interp.logit_lens(model, some, **format).table,
        lambda some, **format: patching.sweep(model, [some], metric="logprob", min_gap=0, **format).table,
    ):
        assert call(prompts, chat=chat).equals(call(problems, chat=chat, template=template))


def test_a_text_answer_is_scored_whole(planted):
    answers = {"68": True, "6": False, "69": False}
    assert interp.solves(planted.model, [Prompt("23+45=", answer=answer) for answer in answers]) == list(
        answers.values()
    )
    start = interp.solves(planted.model, [Prompt("23+45=", answer="6", open_ended=False)])
    assert start == [planted.model.cfg.model_name == "digits"]


@pytest.mark.parametrize("whole_answer", [False, True])
@pytest.mark.parametrize("as_tokens", [False, True])
def test_interchange_on_prompts_finds_the_planted_carry(planted, whole_answer, as_tokens):
    def spelt(text):
        return planted.model.tokenizer.encode(text) if as_tokens else text

    make = Prompt.from_tokens if as_tokens else Prompt
    problem_of = {make(spelt(f"{p}="), answer=spelt(str(p.answer))): p for p in PROBLEMS[:150]}
    carry = Feature.carry("ones")
    feature = Feature(
        "carry",
        value=lambda prompt: carry.value(problem_of[prompt]),
        at="last",
        counterfactual=lambda base, source: spelt(str(carry.counterfactual(problem_of[base], problem_of[source]))),
    )
    pairs = interp.feature_pairs(problem_of, feature, 30) + interp.feature_pairs(problem_of, feature, 10, same=True)
    directions = [planted.direction("real"), planted.direction("decoy")]
    result = patching.interchange(planted.model, pairs, feature, directions=directions, whole_answer=whole_answer)
    assert result.table.counterfactual.tolist() == [0, 0, 1, 0, 0] + [0] * 5
    assert set(result.table.kept) == {1} and result.table.n[0] > 15
    with pytest.raises(InputError, match="pass train="):
        patching.interchange(planted.model, pairs, feature)
    with pytest.raises(InputError, match="needs a Problem"):
        patching.interchange(planted.model, pairs, carry)


def test_a_feature_is_by_default_the_answer_itself(planted):
    prompts = [problem.prompt(TEMPLATE) for problem in PROBLEMS[:200]]
    train, test = interp.split_prompts(prompts)
    tens = Feature("tens", value=lambda prompt: prompt.answer[0], at="last")
    pairs = interp.feature_pairs(test, tens, 20)
    table = patching.interchange(planted.model, pairs, tens, directions=["full"]).table
    assert table.counterfactual.tolist() == [0, 1, 1, 1, 1]
    learned, _ = patching.fit_das(planted.model, interp.feature_pairs(train, tens, 8), tens, layers=3, steps=1)
    assert set() < learned.fitted_on <= {prompt.group for prompt in train}


def test_a_sweep_never_averages_one_position_with_another(model):
    def pair(first, second):
        return Prompt(f"{first}:x>", {"end": ">"}, answer="a"), Prompt(f"{second}:y>", answer="b")

    table = patching.sweep(model, [pair("pq", "pq"), pair("qr", "qr")], layers=1, min_gap=0).table
    assert table.set_index("position").n.to_dict() == {
        "position 0": 2,
        "position 1": 2,
        ":": 2,
        "position 3": 2,
        "last": 2,
    }


@pytest.mark.parametrize("name", ["io", "io.last"])
def test_a_part_that_moves_within_a_pair_cannot_be_swept_by_name(model, name):
    pair = Prompt("ab?", {name: "a"}, answer="a"), Prompt("cb?", {name: "b"}, answer="b")
    assert patching.sweep(model, [pair], layers=0, min_gap=0).table.position.tolist() == ["position 0", "b", "last"]
    with pytest.raises(InputError, match="at other tokens"):
        patching.sweep(model, [pair], at=name, min_gap=0)


@torch.no_grad()
def test_without_answers_the_effect_is_the_metric_scaled(model):
    def metric(logits, base, source):
        return logits[-1, 7] - logits[-1].mean()

    start, patched, end = (float(metric(model(text)[0], None, None)) for text in ("12=", "32=", "34="))
    result = patching.sweep(model, [("12=", "34=")], layers=0, at=0, metric=metric, min_gap=0)
    assert result.table.value.item() == pytest.approx(patched, abs=1e-4) and result.meta["effect_of"] == "value"
    assert result.table.effect.item() == pytest.approx((patched - start) / (end - start), abs=1e-3)
    exact = patching.sweep(model, [("12=", "34=")], site="z", metric=metric, min_gap=0).table.effect
    screened = patching.attribute(model, [("12=", "34=")], metric=metric, min_gap=0).table.effect
    assert sorted(screened) == pytest.approx(sorted(exact), abs=1e-3)
    with pytest.raises(InputError, match="needs answers"):
        patching.sweep(model, [("12=", "34=")])
    with pytest.raises(InputError, match="no gradient"):
        patching.attribute(model, [("12=", "34=")], metric=lambda *given: metric(*given).item(), min_gap=0)


def test_probes_and_directions_take_bare_tensors():
    labels = torch.arange(40) % 2
    x = torch.randn(40, 5, generator=torch.Generator().manual_seed(0)) + 20 * labels[:, None] * torch.eye(5)[0]
    assert interp.fit_probes(x.numpy(), labels).table.accuracy.tolist() == [1]
    assert interp.train_probe(x, labels).predict(x).tolist() == [labels.tolist()]
    direction = patching.fit_direction(x[None], labels)
    assert abs(direction.at(0)[0, 0]) > 0.99 and not direction.fitted_on


def test_naming_a_part_does_not_make_a_prompt_unseen(model):
    direction = patching.fit_direction(interp.capture(model, TOKENS[:20], layers=1), [0, 1] * 10)
    with pytest.raises(InputError, match="was fitted on"):
        direction.check_unseen([Prompt.from_tokens(TOKENS[0].tokens, positions={"a": 0})])


@pytest.mark.parametrize("name", ["last", "all", "prompt", "answer.x"])
def test_a_part_with_a_built_in_name_is_refused(model, name):
    prompt = Prompt("ab.", {"first": "a", name: "b"}, answer="c", answer_spans={"x": "c"})
    with pytest.raises(InputError, match=f"a part named '{name}'"):
        interp.capture(model, [prompt], at=name)


def test_an_answer_may_end_with_the_end_of_text_token(planted):
    base, source = Prompt("23+45=", answer="68</s>"), Prompt("17+19=", answer="36</s>")
    feature = Feature("sum", value=lambda prompt: prompt.answer, at="last")
    table = patching.interchange(
        planted.model, [(base, source)], feature, directions=["full"], layers=0, whole_answer=True
    ).table
    assert interp.solves(planted.model, [base]) == [True] and table.base.item() == 1


def test_only_a_result_on_problems_records_a_template(model, tmp_path):
    def words(model, settings):
        return patching.measure(model, [Prompt("ab", answer="c")], {"none": []}, **settings.format)

    def added(model, settings):
        return interp.logit_lens(model, [Problem(1, 2).prompt(settings.template)], layers=1)

    for _ in range(2):  # the saved result must not look like one that was made with other settings
        done = interp.run([words], [model], out=tmp_path)
    assert (
        not done.failures and "Calculate" not in str(done.results[0].meta) + interp.write_report(tmp_path).read_text()
    )
    meta = interp.run([added], [model], out=tmp_path).results[0].meta
    assert meta["template"] == meta["settings"]["template"] == interp.Settings().template
    assert "They differ in" not in interp.write_report(tmp_path).read_text()
    assert interp.capture(model, ["a"]).meta["template"] is None
    assert interp.capture(model, ["a", Problem(1, 2)], template="{a}+{b}=").meta["template"] == "{a}+{b}="
