"""On many architectures, each site matches Hugging Face or is refused, as the table in docs/models.md says."""

import re
import warnings
from contextlib import suppress

import pytest
import tiny
import torch
import zoo
from paths import ROOT
from transformer_lens import HookedTransformer

import interp
from interp import InputError, InterpWarning, ModelError, Prompt, patching
from interp.engine.checks.paths import why_plain
from interp.engine.checks.sites import check_layers
from interp.engine.fast.packed import SITES as FAST_SITES
from interp.models.fingerprints import fingerprint

STREAM = ["resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out"]
SITES = [*STREAM, "q", "k", "v", "z", "pattern", "pre", "pre_linear", "post", "lens"]
BASE, SOURCE = [20, 31, 42, 53, 64, 75, 86, 97, 108], [21, 33, 45, 57, 69, 81, 93, 105, 117]
PROMPTS = [Prompt.from_tokens(BASE), Prompt.from_tokens(SOURCE[:4])]  # the second makes a batch with padding


def documented():
    """For each architecture, what it loads as, its path, and the sites that it lacks, can only read, and refuses."""
    page = (ROOT / "docs/models.md").read_text()
    rows = [line.strip("|").split("|") for line in page.partition("## Sites")[2].splitlines() if line.startswith("| `")]
    return {
        name: [kind.strip(), path.strip(), *(re.findall(r"`(\w+)`", cell) for cell in cells)]
        for names, kind, path, *cells in rows
        for name in re.findall("`(.*?)`", names)
    }


def assert_close(ours, theirs):
    assert ours.shape == theirs.shape and (ours - theirs).norm() < 1e-3 * theirs.norm()


def columns_of(ours, theirs):
    distances = torch.cdist(ours.T.double(), theirs.T.double()).min(1)
    assert distances.values.max() < 1e-3 and len(set(distances.indices.tolist())) == ours.shape[1]
    return distances.indices


def check_reading(model, oracle, site):
    """Compare a site with Hugging Face's. Return, for each layer, what to zero in that model to zero the site."""
    each = interp.capture_each(model, PROMPTS[:1], range(len(BASE)), site=site)
    layers, values = each[0].layers, torch.cat([acts.values for acts in each.values()], dim=1)
    if site == "pattern":
        assert_close(values, torch.stack(oracle.patterns(BASE)))
        return {}
    assert_close(interp.capture(model, PROMPTS, site=site).values[:, 0], values[:, -1])
    zeroed = {}
    for layer, ours in zip(layers, values.flatten(2), strict=True):
        if site in STREAM:
            assert_close(ours, oracle.stream(BASE, *((site, layer) if layer else ("resid_pre", 1))))
            zeroed[layer] = oracle.silenced(site, layer) if site.endswith("out") else None
        else:
            module, side = oracle.projection(site, layer), "in" if site in ("z", "post") else "out"
            theirs = oracle.run(BASE, module, side)
            columns = slice(None)
            if ours.shape == theirs.shape:
                assert_close(ours, theirs)
            else:  # every fused projection has q before k before v, and the gate first
                columns = columns_of(ours, theirs)
                assert (columns[0] == 0) == (site in ("q", "pre"))
                assert (columns[-1] == theirs.shape[1] - 1) == (site in ("v", "pre_linear"))
            zeroed[layer] = module, side, columns
    return zeroed


def check_editing(model, oracle, site, zeroed):
    if site.startswith("resid"):  # with the whole stream replaced, the run is the source's
        source, expected = Prompt.from_tokens(SOURCE), oracle.run(SOURCE)
        edits = [patching.Replace(site=site, layers=layer, at="all", source=source) for layer in zeroed]
    else:
        expected = oracle.run(BASE, zeroed=zeroed.values())
        edits = [patching.Ablate(site=site, layers=list(zeroed), at="all", kind="zero")]
    for edit in edits:
        with patching.apply(model, edit):
            assert_close(interp.logits(model, PROMPTS[:1])[0], expected[-1])


def check_lens(model, oracle):
    table = interp.top_tokens(model, PROMPTS[0], layers=model.cfg.n_layers).table
    expected = oracle.run(BASE)[-1].softmax(-1).topk(5)
    assert table.id.tolist() == expected.indices.tolist()
    assert table.probability.tolist() == pytest.approx(expected.values.tolist(), rel=1e-3)


def check_path(model, oracle):
    """Compare prompts that branch, and that outrun any window, with Hugging Face's. Return the path that they take."""
    long = [(7 * i) % 200 + 2 for i in range(70)]
    rows = [long, *(long[:shared] + BASE[: 1 + shared % 7] for shared in range(0, 60, 5))]
    prompts = [Prompt.from_tokens(row) for row in rows]
    if outcome(model, oracle, "resid_post") == "matches":
        assert_close(interp.logits(model, prompts), torch.stack([oracle.run(row)[-1] for row in rows]))
        for row, written in zip(rows[:3], interp.generate(model, prompts[:3], max_tokens=3), strict=True):
            assert oracle.run(row + written)[len(row) - 1 : -1].argmax(-1).tolist() == written
    if why_plain(model, len(long)):
        return "plain"
    for site in FAST_SITES:  # a site that failed its own trial would pass the other checks on the plain path
        with suppress(InputError, ModelError):
            check_layers(model, site, None)
            assert why_plain(model, read=site) is None
    return "fast"


def outcome(model, oracle, site):
    try:
        zeroed = check_lens(model, oracle) if site == "lens" else check_reading(model, oracle, site)
        if zeroed:
            check_editing(model, oracle, site, zeroed)
    except (InputError, ModelError) as error:
        assert type(oracle.hf).__name__ in str(error) and re.search(f"site ({site}|resid_post)", str(error))
        return "lacks" if isinstance(error, InputError) else "reads" if "edited" in str(error) else "refuses"
    return "matches"


def row_of(name, folder):
    oracle = zoo.Oracle(zoo.save(name, folder))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*runs as a TransformerBridge", InterpWarning)
            model = interp.load_model(folder, device="cpu")
    except ModelError as error:
        assert type(oracle.hf).__name__ in str(error)
        return ["Refused", "", [], [], []]
    assert model.W_E.data_ptr() != model.W_U.data_ptr()
    key = fingerprint(model)
    model.train()  # dropout must not reach any site
    found = {site: outcome(model, oracle, site) for site in SITES}
    kind = "Hooked" if isinstance(model, HookedTransformer) else "Bridge"
    path = check_path(model, oracle).title()
    assert fingerprint(model) == key  # or the disk cache would never be hit
    return [kind, path, *([site for site in SITES if found[site] == one] for one in ("lacks", "reads", "refuses"))]


@pytest.mark.parametrize("name", zoo.CONFIGS)
@pytest.mark.slow
def test_each_site_matches_hugging_face_or_is_refused(name, tmp_path):
    assert row_of(name, tmp_path) == documented()[name]


@pytest.mark.parametrize("name", [name for name, row in documented().items() if row[0] == "Hooked"])
@pytest.mark.slow
def test_a_model_that_converts_has_the_fast_path_as_a_bridge_too(name, tmp_path):
    folder = zoo.save(name, tmp_path)
    assert check_path(tiny.as_bridge(folder), zoo.Oracle(folder)) == "fast"


def test_the_table_holds_the_tested_architectures_alone():
    assert set(documented()) == set(zoo.CONFIGS)
    assert len({name.split()[0] for name, row in documented().items() if row[0] != "Refused"}) >= 30
    paths = [row[1] for row in documented().values()]
    assert paths.count("Fast") >= 2 * paths.count("Plain")
