"""`best_template`, and the prompt and the operation that a run uses."""

import pickle
import re
from dataclasses import replace

import pandas as pd
import pytest
import scripted
from planted import PROBLEMS, Planted

import interp
from interp import InputError, Settings
from interp.studies import prompt_choice
from interp.studies.common.addition import pool

pytestmark = pytest.mark.usefixtures("blank_figures")

PAPERS, QUESTION = "Calculate: {a}+{b} = ", "Q: {a} + {b}\nA: "
IN_CHAT = "What is {a} + {b}? Reply with only the number."
ENDINGS = {"papers": r"Calculate: (\d+)([-+x*])(\d+) = ", "question": r"Q: (\d+) (.) (\d+)\nA: "}
ENDINGS["chat"] = r"What is (\d+) (.) (\d+)\? Reply with only the number.\nassistant:\n"
SMALL = Settings(n=20, probe_seeds=1, items="0..9", layers=[8])


def picky(**skill):
    """With each named prompt it solves this many in 100, which are the same ones for every prompt."""

    def script(text, position):
        for name, share in skill.items():
            if match := re.search(ENDINGS[name] + "$", text):
                problem, states = interp.Problem(int(match[1]), int(match[3]), match[2]), 0.01 * scripted.noise(text)
                states[:, scripted.SAY] = problem.answer + ((37 * problem.a + problem.b) % 100 >= share)
                return states
        return scripted.ending()

    return scripted.scripted(script)


def test_the_best_comes_first_with_the_accuracy_that_solves_gives():
    model, problems = picky(papers=40, question=80, chat=60), interp.sample_problems(50, answer_digits=3)
    table = interp.best_template(model, problems).table
    assert list(zip(table.template, table.chat, strict=True))[:3] == [
        (QUESTION, False),
        (IN_CHAT, True),
        (PAPERS, False),
    ]
    for row in table.itertuples():
        right = interp.solves(model, problems, template=row.template, chat=row.chat)
        assert (row.n, row.accuracy) == (50, sum(right) / 50) and row.low <= row.accuracy <= row.high


def test_a_prompt_that_cannot_be_fed_is_left_out_and_a_mistaken_one_is_refused():
    model = picky(papers=100)
    model.tokenizer.chat_template = None
    result = interp.best_template(model, interp.sample_problems(5, answer_digits=3))
    assert not result.table.chat.any() and len(result.meta["left_out"]) == 2
    with pytest.raises(InputError, match="none of these prompts"):
        interp.best_template(model, chat=True)
    with pytest.raises(InputError, match=r"has no \{b\}"):
        interp.best_template(model, templates=[PAPERS, "{a}="])


@pytest.mark.parametrize(
    ("skill", "template", "chat", "said"),
    [
        ({"papers": 95, "question": 100}, PAPERS, False, "the addition paper's prompt"),
        ({"papers": 60, "question": 64}, PAPERS, False, "None of 7 others does clearly better"),
        ({"papers": 0}, PAPERS, False, "None of 7 others"),
        ({"papers": 40, "question": 80}, QUESTION, False, "the best of 8"),
        ({"papers": 40, "chat": 80}, IN_CHAT, True, "in chat. That prompt is the best of 8"),
    ],
)
def test_a_run_keeps_the_papers_prompt_unless_another_is_clearly_better(tmp_path, skill, template, chat, said):
    done = interp.run(["lens", "orderliness"], picky(**skill), SMALL, out=tmp_path)
    lens, orderliness = done.results
    assert (lens.meta["template"], lens.meta["chat"]) == (template, chat) and not orderliness.meta["chat"]
    page = done.report.read_text().replace("&#39;", "'")
    assert said in page and ("not all made alike" in page) == chat


def test_a_given_template_is_kept_even_if_it_is_the_papers(tmp_path):
    model, given = picky(papers=40, question=80), replace(SMALL, template=PAPERS)
    assert given.has_template and not pickle.loads(pickle.dumps(replace(SMALL, n=5))).has_template
    assert "--template" in given.flags() and "--template" not in SMALL.flags()
    for name, models, settings in [("given", model, given), ("training", {"step 5": model}, SMALL)]:
        (lens,) = interp.run("lens", models, settings, out=tmp_path / name).results
        assert lens.meta["template"] == PAPERS
    assert interp.run_study("lens", model, SMALL).meta["template"] == PAPERS


def test_the_same_run_again_reuses_its_result_and_models_are_compared_across_prompts(model, tmp_path):
    models, settings = {"one": model, "other": Planted("digits").model}, Settings(problems=PROBLEMS[:40])
    first, again = (interp.run("lens", models, settings, out=tmp_path).results for _ in range(2))
    assert [result.meta["template"] for result in again] == [PAPERS, "{a}+{b}="]
    assert (tmp_path / "lens-compared.json").exists() and not list(tmp_path.glob("*/set-aside"))
    pd.testing.assert_frame_equal(first[1].table, again[1].table)


def test_the_prompt_that_was_used_decides_what_is_alike(tmp_path):
    model, settings = Planted("digits").model, Settings(problems=PROBLEMS[:40])
    interp.run("lens", model, settings, out=tmp_path)
    done = interp.run(["lens", "accuracy"], model, replace(settings, template="{a}+{b}="), out=tmp_path)
    assert len(done.results) == 2 and "not all made alike" not in done.report.read_text()
    with pytest.raises(InputError, match=r"other settings \(template\)"):
        interp.run("lens", model, replace(settings, template=PAPERS), out=tmp_path)
    assert (
        "They differ in: template"
        in interp.run("digits", model, replace(settings, template=PAPERS), out=tmp_path).report.read_text()
    )


def test_the_report_says_if_no_problems_are_left_to_choose_on(tmp_path):
    every_sum = Settings(problems=interp.sample_problems(100, digits=1))
    assert (
        "No other was tried" in interp.run("lens", Planted("digits").model, every_sum, out=tmp_path).report.read_text()
    )


def test_a_users_study_is_never_put_in_chat(tmp_path):
    def own(model, settings):
        return interp.Result("own", pd.DataFrame([settings.format]))

    (result,) = interp.run(own, picky(question=60, chat=100), SMALL, out=tmp_path).results
    assert result.table[["template", "chat"]].to_numpy().tolist() == [[QUESTION, False]]


@pytest.mark.parametrize(
    "settings",
    [
        Settings(),
        Settings(op="-", preset="paper"),
        Settings(op="*"),
        Settings(op="x", preset="paper"),
        Settings(problems=interp.sample_problems(900, digits=2, answer_digits=2)),
    ],
)
def test_the_prompt_is_chosen_on_other_problems_than_are_tested(settings):
    others, tested = prompt_choice._other_problems(settings), pool(settings, paper=2500)
    assert len(others) == (15 if settings.op == "x" else 100)  # 2,500 products leave few others
    assert {problem.op for problem in others} == {settings.op}
    assert not {problem.group for problem in others} & {problem.group for problem in tested}


@pytest.mark.parametrize("op", ["-", "x"])
def test_op_sets_the_problems_of_the_studies_that_take_any_and_skips_the_rest(tmp_path, op):
    model, settings = picky(papers=100), replace(SMALL, op=op, n=60)
    lens, carry = interp.run(["lens", "carry"], model, settings, out=tmp_path).results
    assert lens.table.top1.item() == 1 and {problem.op for problem in pool(settings)} == {op}
    assert carry.table.empty and carry.findings == [f"Not run. This study has no meaning for the operation {op}."]
    assert set(pd.read_csv(tmp_path / "verdicts.csv").query("study == 'carry'").verdict) == {"does not apply"}
    assert "carry-swap" not in (tmp_path / "report.html").read_text()
    with pytest.raises(InputError, match=r"other settings \(op\)"):
        interp.run("lens", model, replace(settings, op="+"), out=tmp_path)


def test_op_picks_its_own_from_the_users_problems():
    mixed = [*interp.sample_problems(10, answer_digits=3), *interp.product_problems(12)]
    with pytest.warns(interp.InterpWarning, match="only 12 of your 22 problems: products"):
        table = interp.run_study("accuracy", picky(papers=100), Settings(op="*", problems=mixed)).table
    assert set(table.op) == {"x"} and table.n.sum() == 12
    with pytest.raises(InputError, match="needs subtractions"):
        interp.run_study("lens", picky(papers=100), Settings(op="-", problems=mixed))
