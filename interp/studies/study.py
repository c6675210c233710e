"""`Study`: a study's method, together with all that the report says about its result."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import interp
from interp.core.arguments import checked
from interp.core.errors import InputError
from interp.studies.claims import Claim, Judge

Summary = Callable[["interp.Result"], Any]
"""Turns a result into a small table and the `charts.Curves` that draws it."""


@dataclass(eq=False)
class Study:
    """A function of (model, settings) that `interp.study` has decorated. Its methods declare more about it.

    Args:
        function: The study's method.
        title: As for `study`.
        topic: As for `study`.
        captions: As for `study`.
        terms: As for `study`.
        claims: What the method `claim` has declared.
        summaries: What the methods `headline` and `lead` have declared, under those names.
    """

    function: Callable[..., Any] | None = None
    title: str = ""
    topic: str = ""
    captions: Mapping[str, str] = field(default_factory=dict)
    terms: Mapping[str, str] = field(default_factory=dict)
    claims: list[Claim] = field(default_factory=list)
    summaries: dict[str, Summary] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.function:
            functools.update_wrapper(self, self.function, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)  # type: ignore[attr-defined]

    @checked
    def claim(
        self,
        text: str,
        *,
        rule: str,
        by_layer: bool = True,
        whole_curve: bool = False,
        needs_addition: bool = False,
        unless: Callable[["interp.Result"], str] | None = None,
    ) -> Callable[[Judge], Claim]:
        """Declare a claim. The decorated function takes the study's result, and returns a `claims.Verdict`.

        Args:
            text: The claim, in a sentence that says no more than the rule tests.
            rule: How it is judged, in words.
            by_layer: The claim is that something holds at some layer, so a run of only some layers cannot refute it.
            whole_curve: The claim is about all layers, so a run of only some cannot judge it at all.
            needs_addition: The claim cannot hold for a result whose `meta` has a `caveat` that the model does not add.
            unless: Takes the result, and returns the reason why the claim has no meaning for that model, or else an
                empty text. With a reason, the report says that the claim does not apply.
        """

        if any(claim.text == text for claim in self.claims):
            raise InputError(f"this study has two claims that say {text!r}. Give each its own words.")

        def decorate(judge: Judge) -> Claim:
            self.claims.append(
                Claim(judge.__name__, text, rule, judge, self.topic, by_layer, whole_curve, needs_addition, unless)
            )
            return self.claims[-1]

        return decorate

    def headline(self, summary: Summary) -> Summary:
        """Declare the few numbers that are drawn against the training step. By default they come from the first chart.

        Args:
            summary: Takes the result, and returns a table with one row for each line, and its `charts.Curves`.
        """
        self.summaries["headline"] = summary
        return summary

    def lead(self, summary: Summary) -> Summary:
        """Declare a small figure for the top of the report. Its caption is the one named `lead`.

        Args:
            summary: Takes the result, and returns a table and its `charts.Curves`. Beside other models, only its first
                panel is drawn. It may return None, to leave the place to another study.
        """
        self.summaries["lead"] = summary
        return summary


@checked
def study(
    title: str = "",
    *,
    topic: str = "",
    captions: Mapping[str, str] | None = None,
    terms: Mapping[str, str] | None = None,
) -> Callable[[Callable[..., Any]], Study]:
    """Decorate a study's `run(model, settings)`, to tell the report about it. Then add claims with `@run.claim`.

    Args:
        title: What the study asks, as a heading.
        topic: The heading of its claims in the report's table. The default is the title.
        captions: What to look for in each figure, by the chart's name. The chart that has no name is `main`.
        terms: Words to explain where the report first uses them, with their meanings.
    """
    captions, terms = dict(captions or {}), dict(terms or {})
    for name, text in (*captions.items(), *terms.items()):
        if not (isinstance(name, str) and isinstance(text, str)):
            raise InputError(f"captions and terms map a name to some text, not {name!r} to {text!r}.")
    return lambda function: Study(function, title, topic or title, captions, terms)
