"""Making active edits hold when the user calls the model itself, rather than through the runner."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from transformer_lens import HookedTransformer

from interp.engine import options
from interp.engine.hooks import Write, attached, turn_on
from interp.engine.model import Model, tokenizer_of
from interp.engine.plain import write_hooks
from interp.engine.positions import Encoded, Format
from interp.engine.tokens import encode
from interp.errors import InputError
from interp.tasks.prompts import AnyPrompt, Prompt

_CURE = "Inside patching.apply, use interp.logits, interp.capture or interp.generate for that."


Recognise = Callable[[str], tuple[AnyPrompt, bool] | None]
"""From a call's text to a prompt that it starts with, if one is known, and whether all the rest is its answer."""


@contextmanager
def editing_direct_calls(model: Model, template: str, recognise: Recognise) -> Iterator[None]:
    """Shadow `forward` and `generate` on this one model, and put back what was there afterwards."""
    before = {name: vars(model).get(name) for name in ("forward", "generate")}
    calls = _Calls(model, template, recognise)
    try:
        vars(model).update(forward=calls.forward, generate=calls.generate)
        yield
    finally:
        for name, method in before.items():
            del vars(model)[name]
            if method is not None:
                vars(model)[name] = method


class _Calls:
    def __init__(self, model: Model, template: str, recognise: Recognise) -> None:
        self.model, self.template, self.recognise = model, template, recognise
        self._forward, self._generate = model.forward, model.generate
        self.shadowed = {"forward": self._forward, "generate": self._generate}
        self._prompts: list[Encoded] = []
        self._generating = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        edits = options.active_edits(self.model)
        if not edits:  # the runner is calling, and has attached them itself
            return self._forward(*args, **kwargs)
        given = self._arguments("forward", args, kwargs)
        if given.get("kwargs", {}).get("past_key_values") is not None:
            raise InputError(f"edits cannot follow a Bridge's key-value cache. {_CURE}")
        cache = given.get("past_kv_cache")
        offset = cache[0].past_keys.shape[1] if cache is not None else 0
        with turn_on(self.model):
            if not (offset or self._generating):
                self._prompts = self._read(given)
            if not self._prompts:
                raise InputError(
                    f"this key-value cache was filled outside the block, so its prompt is unknown. {_CURE}"
                )
            new = given["input"].shape[:2][-1] if isinstance(given["input"], torch.Tensor) else 0
            prompts = [replace(p, tokens=p.tokens + (0,) * (offset + new - len(p.tokens))) for p in self._prompts]
            writes: list[Write] = [write for edit in edits for write in edit.bind(prompts)]
            # First at each point, so that run_with_cache and the user's own hooks see the edited values.
            hooks = write_hooks(self.model, writes, range(len(prompts)), offset)
            with options.overridden(edits=()), attached(hooks, first=True):
                return self._forward(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        if not options.active_edits(self.model):
            return self._generate(*args, **kwargs)
        if not isinstance(self.model, HookedTransformer):
            raise InputError(f"edits cannot follow a Bridge's own generate. {_CURE}")
        with turn_on(self.model):
            self._prompts = self._read(self._arguments("generate", args, kwargs))
            self._generating = True
            try:
                return self._generate(*args, **kwargs)
            finally:
                self._generating = False

    def _arguments(self, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        function: Callable[..., Any] = getattr(type(self.model), method)
        return inspect.signature(function).bind(self.model, *args, **kwargs).arguments

    def _read(self, given: dict[str, Any]) -> list[Encoded]:
        """The prompts of a call. Those that are recognised have their named positions."""
        tokens = given["input"]
        if isinstance(tokens, str | list):
            tokens = self.model.to_tokens(tokens, prepend_bos=given.get("prepend_bos"))
        if tokens.is_floating_point() or given.get("start_at_layer") is not None:
            raise InputError(f"edits need the call's tokens, to find their positions. {_CURE}")
        rows, mask = torch.atleast_2d(tokens).tolist(), given.get("attention_mask")
        if (mask is not None and not mask.all()) or self._looks_padded(rows):
            raise InputError(f"edits cannot find their positions in a padded batch. {_CURE}")
        return [self._prompt(tuple(row)) for row in rows]

    def _looks_padded(self, rows: list[list[int]]) -> bool:
        """The pad token is often BOS too, so one at the start of every row is no padding."""
        tokenizer = tokenizer_of(self.model)
        if tokenizer is None:
            return False
        pad = tokenizer.pad_token_id
        if tokenizer.padding_side == "left" and len({row[0] == pad for row in rows}) > 1:
            return True
        return any(len(row) > 1 and pad in (row[1], row[-1]) for row in rows)

    def _prompt(self, row: tuple[int, ...]) -> Encoded:
        tokenizer = tokenizer_of(self.model)
        if tokenizer is None:
            return Encoded(Prompt.from_tokens(row), row, len(row), (), {"target": tuple(range(len(row)))}, {})
        bos = row[0] == tokenizer.bos_token_id
        text = tokenizer.decode(row[bos:])
        format: Format = {"template": self.template, "bos": bos}
        if recognised := self.recognise(text):
            prompt, rest_is_answer = recognised
            (known,) = encode(self.model, [prompt], **format)
            if known.tokens[: known.n_prompt] == row[: known.n_prompt]:
                if rest_is_answer:
                    return known
                names = {name: where for name, where in known.names.items() if max(where) < len(row)}
                return Encoded(text, row, len(row), (), names | {"target": tuple(range(bos, len(row)))}, format, bos)
        return Encoded(text, row, len(row), (), {"target": tuple(range(bos, len(row)))}, format, bos)
