"""What the model writes, which of its tokens is explained, and against which other token."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxtyping import Float
from torch import Tensor

from interp.core.errors import InputError, check_count
from interp.engine.decoding import greedy, text_after
from interp.engine.logits import Readout
from interp.engine.scoring import judge, longest_reply, reply_text
from interp.explanation.feeding import as_fed
from interp.measures.answers import number_rule
from interp.models.model import Model, tokenizer_of
from interp.patching.metrics import first_difference
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.prompts import Prompt
from interp.tokenization.encoding import encode, with_answer
from interp.tokenization.positions import Encoded, token_text

LONGEST_REPLY = 32
RUNNER_UP, TRUE_ANSWER, GIVEN, ENDING = "the runner-up", "the true token", "the given rival", "an ending"
_ENDINGS_TRIED = 200


@dataclass(frozen=True)
class Focus:
    """One token of an answer, and its rival. The *logit difference* is that token's logit less the rival's."""

    model: Model
    prompt: Encoded
    written: tuple[int, ...]
    """The model's greedy reply, up to the end of its answer."""
    is_right: bool | None
    answer: tuple[int, ...]
    """The answer that is fed in and explained: what was written, unless the true one is set against another."""
    index: int
    rival: int
    rival_is: str

    @property
    def token(self) -> int:
        return self.answer[self.index]

    @property
    def position(self) -> int:
        return self.prompt.n_prompt - 1 + self.index

    @property
    def follows_the_model(self) -> bool:
        """Whether the tokens that are fed in before the explained one are those that the model writes."""
        return self.answer[: self.index] == self.written[: self.index]

    @functools.cached_property
    def subject(self) -> Prompt:
        return as_fed(self.prompt, self.answer, self.index)

    @functools.cached_property
    def encoded(self) -> Encoded:
        return encode(self.model, [self.subject])[0]

    def logit_difference(self, logits: Float[Tensor, "*layer slot d_vocab"], prompt: object = None) -> Tensor:
        return logits[..., self.index, self.token] - logits[..., self.index, self.rival]

    def text(self, token: int) -> str:
        return token_text(self.model.tokenizer, token)

    def reply(self, tokens: Sequence[int]) -> str:
        """Some tokens after the prompt, as text in which blanks at the ends and line breaks show."""
        text = text_after(self.model, self.prompt, tokens)
        return text.strip() if text.strip().isprintable() and text.strip() else "".join(map(self.text, tokens))


def answer_logits(model: Model, prompt: Encoded, answer: Sequence[int]) -> Float[Tensor, "slot d_vocab"]:
    (fed,) = encode(model, [as_fed(prompt, answer, 0)])
    return Readout(model, [fed], [fed.answer_slots]).scores(lambda logits, _: logits[0], on_cpu=True)[0][0]


def choose_focus(model: Model, prompt: Encoded, against: Any, token: int | None) -> Focus:
    """The first token that differs from `against` or from the truth. In a right answer, the closest call."""
    if against is not None and token is not None:
        raise InputError("give against or token, not both: against picks the first token in which the answers differ.")
    other = None if against is None else with_answer(model, prompt, against).answer
    if max(len(prompt.answer), len(other or ())) > LONGEST_REPLY:
        raise InputError(f"explain shows answers of up to {LONGEST_REPLY} tokens. Give the start of this one.")
    written, is_right = _reply(model, prompt, len(other or ()) or check_count("token", token or 1, LONGEST_REPLY))
    made = functools.partial(Focus, model, prompt, written, is_right)

    if other is not None:
        ours = prompt.answer or written
        if (k := first_difference(ours, other)) is None:
            which = "its answer" if prompt.answer else "what the model writes"
            how = "is the same as" if ours == other else "only stops earlier or later than"
            raise InputError(f"after {prompt}, {against!r} {how} {which}, so the two differ in no token.")
        return made(ours, k, other[k], GIVEN)

    logits, departure = answer_logits(model, prompt, written), None
    if is_right is False:
        departure = first_difference(written, prompt.answer)
        departure = min(len(prompt.answer), len(written) - 1) if departure is None else departure
    if token is not None:
        k = check_count("token", token, len(written)) - 1
    elif departure is not None:
        k = departure
    else:
        margins = -logits.topk(2).values.diff()[:, 0]
        k = min(_content(model, prompt, written), key=lambda k: float(margins[k]))
    others = [one for one in logits[k].topk(min(_ENDINGS_TRIED, logits.shape[1])).indices.tolist() if one != written[k]]
    if k == departure and prompt.answer[k : k + 1] not in ((), written[k : k + 1]):
        return made(written, k, prompt.answer[k], TRUE_ANSWER)
    if k == departure and (endings := [one for one in others if judge(model, prompt, [*written[:k], one])]):
        return made(written, k, endings[0], ENDING)
    return made(written, k, others[0], RUNNER_UP)


def _reply(model: Model, prompt: Encoded, length: int) -> tuple[tuple[int, ...], bool | None]:
    """The greedy reply, and whether it is right. With no answer to judge it by, it has `length` tokens."""
    if not prompt.answer:
        return tuple(greedy(model, [prompt], [length], keep_end=True)[0]), None

    def is_enough(_: int, reply: list[int]) -> bool:
        if isinstance(prompt.source, Problem):
            return number_rule(prompt).read(*reply_text(model, prompt, reply)) is not None
        return len(reply) >= len(prompt.answer) and judge(model, prompt, reply) is not None

    (reply,) = greedy(model, [prompt], [longest_reply(model, prompt)], is_enough, keep_end=True)
    is_right, departure = bool(judge(model, prompt, reply)), first_difference(reply, prompt.answer)
    if is_right and departure is None:
        return tuple(reply[: len(prompt.answer)]), True
    needed = 0 if is_right else len(prompt.answer) if departure is None else departure
    written = tuple(reply[: 1 + max(needed, *_content(model, prompt, reply))])
    if is_right and len(written) > LONGEST_REPLY:
        raise InputError(
            f"the model takes {len(written)} tokens to answer {prompt}, and explain shows up to {LONGEST_REPLY}. Use "
            "a template after which it answers at once."
        )
    return written[:LONGEST_REPLY], is_right


def _content(model: Model, prompt: Encoded, reply: Sequence[int]) -> list[int]:
    """The indices of a reply's tokens that hold a digit or, outside a problem, a letter. If none does, the first."""
    if prompt.is_tokens:
        return list(range(len(reply)))
    counts = str.isdigit if isinstance(prompt.source, Problem) else str.isalnum
    texts = [tokenizer_of(model).decode([token], skip_special_tokens=True) for token in reply]
    return [k for k, text in enumerate(texts) if any(map(counts, text))] or [0]
