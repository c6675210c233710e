"""What `with_dictionary` accepts and refuses, with real SAELens dictionaries."""

from types import SimpleNamespace

import pytest
import torch
from dictionaries import TopK

import interp
from interp import InputError, patching

PROBLEMS = interp.sample_problems(64, answer_digits=3)


@pytest.fixture(scope="module")
def sae_lens():
    return pytest.importorskip("sae_lens")


def standard(sae_lens, hook_name, d_in=32, config=(), **metadata):
    torch.manual_seed(0)
    metadata = sae_lens.saes.sae.SAEMetadata(hook_name=hook_name, **metadata)
    return sae_lens.StandardSAE(sae_lens.StandardSAEConfig(d_in=d_in, d_sae=80, metadata=metadata, **dict(config)))


def attach(model, sae, **where):
    with interp.with_dictionary(model, sae, **where):
        return interp.capture(model, PROBLEMS[:4], site="latents")


def test_a_trained_dictionary_explains_more_than_it_did_before(model, sae_lens, tmp_path):
    torch.manual_seed(0)
    acts = interp.capture(model, interp.sample_problems(512, seed=1), layers=2).layer(2)
    metadata = sae_lens.saes.sae.SAEMetadata(hook_name="blocks.1.hook_resid_post")
    sae = sae_lens.TopKTrainingSAE(sae_lens.TopKTrainingSAEConfig(d_in=32, d_sae=128, k=8, metadata=metadata))
    sae.b_dec.data = acts.mean(0)

    def score():
        sae.save_inference_model(tmp_path)
        with interp.with_dictionary(model, sae_lens.SAE.load_from_disk(tmp_path)):
            return interp.score_dictionary(model, PROBLEMS).table.iloc[0]

    before = score()
    settings = sae_lens.config.SAETrainerConfig(300 * 512, train_batch_size_samples=512, lr=1e-2, lr_end=1e-2)
    sae_lens.SAETrainer(settings, sae, iter(lambda: acts.clone(), None)).fit()
    after = score()
    assert before.high < after.low and after.explained > 0.7 and after.kl_high < after.kl_mean_low
    assert (after.site, after.layer, after.active) == ("resid_post", 2, 8)


@pytest.mark.parametrize(
    ("hook", "d_in", "config"),
    [
        ("blocks.1.hook_resid_post", 32, {}),
        ("blocks.1.hook_resid_pre", 32, {"normalize_activations": "layer_norm"}),
        ("blocks.1.hook_mlp_out", 32, {"normalize_activations": "constant_norm_rescale"}),
        ("blocks.1.attn.hook_z", 64, {"reshape_activations": "hook_z"}),
    ],
)
def test_an_edit_equals_the_dictionarys_own_forward_pass_with_its_error_term(model, sae_lens, hook, d_in, config):
    sae, text = standard(sae_lens, hook, d_in, config), "12+34="

    @torch.no_grad()
    def splice(acts, hook):
        error = acts - sae(acts)
        with sae.hooks([("hook_sae_acts_post", lambda latents, hook: latents * (torch.arange(80) >= 30))]):
            return sae(acts) + error

    expected = model.run_with_hooks(text, fwd_hooks=[(hook, splice)], prepend_bos=False)[0, -1]
    edit = patching.Ablate(kind="zero", site="latents", layers=2, at="all", neurons=range(30))
    with interp.with_dictionary(model, sae), patching.apply(model, edit):
        found = interp.logits(model, [text])[0]
    assert torch.allclose(found, expected, atol=1e-3)
    assert not torch.allclose(found, interp.logits(model, [text])[0], atol=1e-2)


@pytest.mark.filterwarnings(r"ignore:\s*This SAE has non-empty")
def test_a_dictionary_trained_on_centred_weights_gets_what_it_saw(load, checkpoint, sae_lens):
    centred = interp.load_model(checkpoint("gpt2"), device="cpu")
    centred.process_weights_(fold_ln=False, center_unembed=False)
    sae = standard(sae_lens, "blocks.2.hook_resid_pre", model_from_pretrained_kwargs={"center_writing_weights": True})
    tokens = torch.tensor([interp.tokens(centred, "two and").id.tolist()])
    expected = sae.encode(centred.run_with_cache(tokens)[1]["blocks.2.hook_resid_pre"])[0, -1]
    with interp.with_dictionary(load("gpt2"), sae):
        found = interp.capture(load("gpt2"), ["two and"], site="latents").values[0, 0]
    assert torch.allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("hook", ["blocks.1.hook_resid_post", "blocks.2.hook_resid_pre", "model.layers.1"])
def test_a_dictionary_is_refused_anywhere_but_where_it_was_trained(model, sae_lens, hook):
    sae = standard(sae_lens, hook)
    assert torch.equal(attach(model, sae).values, attach(model, sae, site="resid_post", layer=2).values)
    for where in ({"site": "resid_post", "layer": 1}, {"site": "mlp_out", "layer": 2}):
        with pytest.raises(InputError, match=f"was trained on {hook}, which is site="):
            attach(model, sae, **where)


def test_other_misfits_are_refused_with_the_cause(model, sae_lens):
    batch_top_k = sae_lens.BatchTopKTrainingSAE(sae_lens.BatchTopKTrainingSAEConfig(d_in=32, d_sae=80, k=4))
    causes = {
        "takes activations of width 16, and resid_post has width 32": standard(sae_lens, None, 16),
        "fails on resid_post, which has width 32": TopK(16),
        "depend on the other tokens in its batch": batch_top_k,
        "is a transcoder": standard(sae_lens, "blocks.1.ln2.hook_normalized", hook_name_out="blocks.1.hook_mlp_out"),
        "site='mlp_out' and layer=3": standard(sae_lens, "model.layers.2.mlp"),
        "site='resid_post' and layer=0": standard(sae_lens, "hook_embed"),
        "which is no site's name. Give both": standard(sae_lens, "model.layers.1.self_attn"),
        "needs the methods encode and decode": torch.nn.Linear(32, 8),
        r"decodes to \(5,\)": SimpleNamespace(encode=torch.relu, decode=lambda latents: latents[:, :5]),
        "not tuple": SimpleNamespace(encode=lambda x: (x, x), decode=torch.relu),
    }
    for cause, sae in causes.items():
        with pytest.raises(InputError, match=cause):
            attach(model, sae, layer=2)
    with pytest.raises(InputError, match="Give layer="):
        attach(model, TopK(32))


def test_latents_exist_only_inside_the_block_and_at_its_layer(model, load):
    with pytest.raises(ZeroDivisionError), interp.with_dictionary(model, TopK(32), layer=2):
        with pytest.raises(InputError, match=r"layer 1 has no latents. The layers with a dictionary are \[2\]"):
            interp.capture(model, PROBLEMS, site="latents", layers=1)
        with pytest.raises(InputError, match="from 0 to 95, not 96"):
            patching.ablate(model, PROBLEMS, site="latents", neurons=96)
        for layer, width in ((2, 96), (1, 50)):
            with pytest.raises(InputError, match="96 latents is already attached at resid_post, layer 2"):
                attach(model, TopK(32, width), layer=layer)
        with pytest.raises(InputError, match="no latents here"):
            interp.capture(load("gpt2"), PROBLEMS, site="latents")
        _ = 1 / 0
    with pytest.raises(InputError, match=r"inside `with interp\.with_dictionary"):
        interp.capture(model, PROBLEMS, site="latents")
