"""A Bridge's own blocks, which are Hugging Face's decoder layers, run on the nodes of a prefix tree.

A decoder layer can already attend to keys that are not its input's: it takes them from a key-value cache, under a
mask. So each tile of nodes is given to it as one row of a batch, with a stand-in for the cache that returns the keys
and values of the tile's ancestors. All the arithmetic is the model's own, and so are the weights and the hook points.

The layer's other arguments, such as its mask and rotary angles, are those that the model makes for an ordinary
sequence, looked up at each node's position. `checks/paths.py` tests whether all this holds for a given model.
"""

import copy
import functools
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import Module, ModuleList
from torch.utils._pytree import tree_map
from transformer_lens.model_bridge import TransformerBridge
from transformers import Cache

from interp.core.errors import ModelError
from interp.engine.fast.kernels import FastKernels
from interp.engine.fast.tiles import Tiles, take
from interp.engine.fast.tree import Branch, KeysAndValues, join
from interp.models.bridges import cache_naming_hooks
from interp.models.hooks import attached
from interp.models.model import device_of
from interp.models.sites import hook_points


class BridgeBlocks:
    """The blocks of a Bridge, on the nodes of some branches."""

    def __init__(self, model: TransformerBridge, branches: Sequence[Branch], first: int) -> None:
        self.model, self.tiles = model, Tiles(branches, first, even=True)
        self.layout = self.tiles.layout(device_of(model))
        positions = torch.arange(self.tiles.longest, device=device_of(model))[None]
        self._calls = _block_calls(model, torch.zeros_like(positions), positions)
        self._tiled: dict[int, Tensor] = {}  # by the id of an argument, since layers share theirs
        self._points = functools.cache(partial(hook_points, model, layers=range(1, model.cfg.n_layers + 1)))

    def embed(self, tokens: Int[Tensor, "node"], positions: Int[Tensor, "node"]) -> Float[Tensor, "node d_model"]:
        return _block_calls(self.model, tokens[:, None], positions[:, None])[0].stream[:, 0]

    def run(
        self,
        layer: int,
        stream: Float[Tensor, "node d_model"],
        earlier: list[KeysAndValues],
        visit: Callable[[str, Tensor], Tensor],
        sites: Collection[str],
        mlp_nodes: list[int] | None,
    ) -> Float[Tensor, "node d_model"]:
        """Run a layer as `HookedBlocks.run` does, except that only `sites` are visited, and every node gets the MLP."""
        n_nodes = len(stream)
        n_tiles, places = self.tiles.count(n_nodes), self.layout.places[:n_nodes]
        cache = _AncestorCache(earlier, self.layout.keys[:n_tiles], places, visit)

        def at_site(site: str, acts: Tensor) -> Tensor:
            if site == "attn_scores":
                return self.tiles.edited(acts, self.layout, places, partial(visit, site))
            by_node = acts.flatten(0, 1)
            return by_node.index_copy(0, places, visit(site, by_node[places])).view_as(acts)

        inner = [site for site in sites if site not in ("resid_pre", "resid_post", "keys", "values")]
        hooks = [(self._points(site)[layer], partial(at_site, site)) for site in inner]
        call, block = self._calls[layer - 1], self.model.blocks[layer - 1]
        args, kwargs = tree_map(partial(self._for_tiles, n_tiles, cache), (call.args, call.kwargs))
        # A tile may also hold nodes that come after these. Nothing is read from them, so any values will do.
        rows = take(visit("resid_pre", stream), self.layout.queries[:n_tiles].clamp(max=n_nodes - 1))
        with attached(hooks), FastKernels(), ExitStack() as stack:
            for hook in cache_naming_hooks(block):  # a user's own Bridge has none
                stack.enter_context(hook)
            output = block(rows, *args, **kwargs)
        if cache.updates != 1:
            raise ModelError(f"layer {layer} does not attend through a key-value cache")
        return (output if isinstance(output, Tensor) else output[0]).flatten(0, 1)[places]

    def _for_tiles(self, n_tiles: int, cache: "_AncestorCache", argument: Any) -> Any:
        """Turn a block's argument for one ordinary sequence into its argument for the first `n_tiles` tiles."""
        if isinstance(argument, Cache):
            return cache
        if not isinstance(argument, Tensor):
            return argument
        if id(argument) not in self._tiled:
            self._tiled[id(argument)] = self._looked_up(argument)
        return self._tiled[id(argument)][:n_tiles]

    def _looked_up(self, argument: Tensor) -> Tensor:
        layout, length = self.layout, self.tiles.longest
        queries = layout.positions[layout.queries]
        is_mask = argument.shape == (1, 1, length, length) and argument.is_floating_point()
        if is_mask:  # it may hold a window
            own = argument[0, 0][queries[:, :, None], layout.key_positions[:, None]]
            return own.masked_fill(~layout.visible, torch.finfo(argument.dtype).min)[:, None]
        if argument.shape[:2] == (1, length) and argument.ndim < 4:  # position ids, or rotary angles
            return argument[0][queries]
        raise ModelError("its layers take a mask or bias of their own kind, as with ALiBi")


class _AncestorCache:
    """Stands in for Hugging Face's key-value cache in one call of a layer, and returns each tile's ancestors."""

    def __init__(
        self,
        earlier: list[KeysAndValues],
        ancestors: Int[Tensor, "tile key"],
        places: Int[Tensor, "node"],
        visit: Callable[[str, Tensor], Tensor],
    ) -> None:
        self.earlier, self.ancestors, self.places, self.visit, self.updates = earlier, ancestors, places, visit, 0

    def update(
        self, keys: Float[Tensor, "tile head query _"], values: Float[Tensor, "tile _ query _"], *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        self.updates += 1
        keys, values = (rearrange(x, "tile head query d -> (tile query) head d")[self.places] for x in (keys, values))
        keys, values = join(*self.earlier, (self.visit("keys", keys), self.visit("values", values)))
        ancestors = self.ancestors.clamp(max=len(keys) - 1)
        return take(keys, ancestors).transpose(1, 2), take(values, ancestors).transpose(1, 2)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a layer asks its cache for {name}, and the fast path keeps only keys and values")


class _Call(NamedTuple):
    stream: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Recorder(Module):
    """Stands in for a block. It notes its arguments, and computes nothing."""

    def __init__(self, block: Module, calls: list[_Call]) -> None:
        super().__init__()
        vars(self).update(block=block, calls=calls)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.block, name)  # a model may ask its block which kind of mask it takes

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.calls.append(_Call(hidden_states, args, kwargs))
        return self.calls[0].stream


def _block_calls(
    model: TransformerBridge, tokens: Int[Tensor, "row pos"], positions: Int[Tensor, "row pos"]
) -> list[_Call]:
    """The arguments that Hugging Face's model would give each block. It is run as a copy whose blocks are recorders."""
    wrapped: Any = model.original_model
    decoder, name = next(
        (part, name) for part in wrapped.modules() for name, child in part._modules.items() if child is model.blocks
    )
    calls: list[_Call] = []
    recording = copy.copy(decoder)
    recording._modules = decoder._modules | {name: ModuleList(_Recorder(block, calls) for block in model.blocks)}
    recording.config = copy.deepcopy(decoder.config)
    recording.config._attn_implementation = "eager"  # the other kinds of attention may leave the mask out
    recording(tokens, position_ids=positions, use_cache=True, output_attentions=False, output_hidden_states=False)
    return calls
