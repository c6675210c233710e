"""Applying the edits in force when the user calls the model directly, as in `model(text)` or `model.generate`."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from interp.core.errors import InputError
from interp.engine import options
from interp.engine.dictionaries.latents import Spliced
from interp.engine.plain import write_hooks
from interp.models.hooks import attached, lock_of
from interp.models.model import HookedTransformer, Model, origin_of, tokenizer_of
from interp.tasks.prompts import AnyPrompt, Prompt
from interp.tokenization.encoding import encode
from interp.tokenization.positions import Encoded, Format

_ADVICE = "Inside patching.apply, use interp.logits, interp.capture or interp.generate for that."


Recognise = Callable[[str], tuple[AnyPrompt, bool] | None]
"""Takes a call's text, and returns a known prompt that starts it and whether the rest is that prompt's answer."""


@contextmanager
def editing_direct_calls(model: Model, template: str, recognise: Recognise) -> Iterator[None]:
    """For the block, replace the methods that run this one model by versions that apply the edits in force."""
    calls = _EditedMethods(model, template, recognise)
    before = {name: vars(model).get(name) for name in calls.shadowed}
    try:
        vars(model).update({name: getattr(calls, name) for name in calls.shadowed})
        yield
    finally:
        for name, method in before.items():
            del vars(model)[name]
            if method is not None:
                vars(model)[name] = method


class _EditedMethods:
    """Replacements for the methods that run a model. `shadowed` holds the originals."""

    def __init__(self, model: Model, template: str, recognise: Recognise) -> None:
        self.model, self.template, self.recognise = model, template, recognise
        names = "forward", "generate", "generate_stream", "hf_generate"
        self.shadowed = {name: getattr(model, name) for name in names if hasattr(type(model), name)}
        self._prompts: list[Encoded] = []
        self._generating = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        edits = options.active_edits(self.model)
        if not edits:  # the runner is calling, and has attached them itself
            return self.shadowed["forward"](*args, **kwargs)
        given = self._arguments("forward", args, kwargs)
        if any(given.get("kwargs", {}).get(name) is not None for name in ("cache", "past_key_values")):
            raise InputError(f"edits cannot follow a Bridge's key-value cache. {_ADVICE}")
        cache = given.get("past_kv_cache")
        offset = cache[0].past_keys.shape[1] if cache is not None else 0
        with lock_of(self.model):
            if not (offset or self._generating):
                self._prompts = self._prompts_of(given)
            if not self._prompts:
                cause = "this key-value cache was filled outside the block, so its prompt is unknown."
                raise InputError(f"{cause} {_ADVICE}")
            new = given["input"].shape[:2][-1] if isinstance(given["input"], torch.Tensor) else 0
            prompts = [replace(p, tokens=p.tokens + (0,) * (offset + new - len(p.tokens))) for p in self._prompts]
            writes = Spliced(self.model, [write for edit in edits for write in edit.bind(prompts)]).writes
            # First at each point, so that run_with_cache and the user's own hooks see the edited values.
            hooks = write_hooks(self.model, writes, range(len(prompts)), offset)
            with options.overridden(edits=()), attached(hooks, first=True):
                return self.shadowed["forward"](*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with self._continuing(self._prompts_to_continue("generate", args, kwargs)):
            return self.shadowed["generate"](*args, **kwargs)

    def generate_stream(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        prompts = self._prompts_to_continue("generate_stream", args, kwargs)
        stream = self.shadowed["generate_stream"](*args, **kwargs)
        while True:
            with self._continuing(prompts):  # the user's own calls may come between two chunks
                chunk = next(stream, None)
            if chunk is None:
                return
            yield chunk

    def hf_generate(self, *args: Any, **kwargs: Any) -> Any:
        with self._continuing(self._prompts_to_continue("hf_generate", args, kwargs)):
            return self.shadowed["hf_generate"](*args, **kwargs)

    def _prompts_to_continue(self, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Encoded]:
        if not options.active_edits(self.model):
            return []
        if not isinstance(self.model, HookedTransformer):
            raise InputError(f"edits cannot follow a Bridge's own {method}. {_ADVICE}")
        return self._prompts_of(self._arguments(method, args, kwargs))

    @contextmanager
    def _continuing(self, prompts: list[Encoded]) -> Iterator[None]:
        """Treat each pass in the block as continuing these prompts, so that a new token is not taken for `last`."""
        with lock_of(self.model), options.decoding():
            self._prompts, self._generating = prompts, bool(prompts)
            try:
                yield
            finally:
                self._generating = False

    def _arguments(self, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return inspect.signature(getattr(type(self.model), method)).bind(self.model, *args, **kwargs).arguments

    def _prompts_of(self, given: dict[str, Any]) -> list[Encoded]:
        """The prompts of a call, from its arguments. A recognised prompt has its named positions."""
        tokens = given["input"]
        if isinstance(tokens, str | list):
            tokens = self.model.to_tokens(tokens, prepend_bos=given.get("prepend_bos"))
        if tokens.is_floating_point() or given.get("start_at_layer") is not None:
            raise InputError(f"edits need the call's tokens, to find their positions. {_ADVICE}")
        rows, mask = torch.atleast_2d(tokens).tolist(), given.get("attention_mask")
        if (mask is not None and not mask.all()) or self._looks_padded(rows):
            raise InputError(f"edits cannot find their positions in a padded batch. {_ADVICE}")
        return [self._prompt(tuple(row)) for row in rows]

    def _looks_padded(self, rows: list[list[int]]) -> bool:
        """True if some row is padded. The pad token is often BOS too, so one that starts every row does not count."""
        tokenizer = tokenizer_of(self.model)
        if tokenizer is None:
            return False
        pad = tokenizer.pad_token_id
        if tokenizer.padding_side == "left" and len({row[0] == pad for row in rows}) > 1:
            return True
        second = max(1, len(origin_of(self.model).leading_tokens))
        return any(len(row) > second and pad in (row[second], row[-1]) for row in rows)

    def _prompt(self, row: tuple[int, ...]) -> Encoded:
        tokenizer = tokenizer_of(self.model)
        if tokenizer is None:
            return Encoded(Prompt.from_tokens(row), row, len(row), (), {"target": tuple(range(len(row)))}, {})
        leading = origin_of(self.model).leading_tokens or (tokenizer.bos_token_id,)
        bos = row[: len(leading)] == leading
        start = len(leading) if bos else 0
        text, whole = tokenizer.decode(row[start:]), {"target": tuple(range(start, len(row)))}
        format: Format = {"template": self.template, "bos": bos}
        if recognised := self.recognise(text):
            prompt, rest_is_answer = recognised
            (known,) = encode(self.model, [prompt], **format)
            if known.tokens[: known.n_prompt] == row[: known.n_prompt]:
                if rest_is_answer:
                    return known
                names = {name: where for name, where in known.names.items() if max(where) < len(row)}
                return Encoded(text, row, len(row), (), names | whole, format, bos)
        return Encoded(text, row, len(row), (), whole, format, bos)
