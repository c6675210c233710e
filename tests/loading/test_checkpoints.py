"""A loaded model is the one that its files hold, or it is refused with the true cause."""

import hashlib
import http.server
import json
import shutil
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest
import tiny
import torch
import zoo
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import Gemma3Config, LlavaConfig, Mistral3Config

import interp
from interp import InterpWarning, ModelError
from interp.loading.load import detach_from_files
from interp.models.hooks import parts_of

pytestmark = pytest.mark.filterwarnings("ignore:.*It runs as a TransformerBridge")

UP = "model.layers.1.mlp.up_proj"


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("qwen3"), tmp_path / "copy")


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def weights_of(folder):
    return {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}


def add_weights(folder, weights):
    save_file(weights_of(folder) | weights, folder / "model.safetensors")


@pytest.mark.parametrize("key", ["quantization_config", "quantization", "compression_config"])
def test_quantisation_in_the_config_is_refused(folder, key):
    change_config(folder, **{key: None})
    interp.load_model(folder)
    change_config(folder, **{key: {"bits": 4, "group_size": 64}})
    with pytest.raises(ModelError, match=f"quantised: its config has {key}"):
        interp.load_model(folder)


def test_quantisation_in_a_nested_config_is_refused(tmp_path):
    Gemma3Config(text_config={"quantization_config": {"quant_method": "fp8"}}).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="quantised"):
        interp.load_model(tmp_path)


@pytest.mark.parametrize("file", ["hf_quant_config.json", "quantize_config.json"])
def test_quantisation_in_a_side_file_is_refused(folder, file):
    (folder / file).write_text('{"bits": 8}')
    with pytest.raises(ModelError, match=f"quantised: it has {file}"):
        interp.load_model(folder)


@pytest.mark.parametrize(
    "weights",
    [
        {f"{UP}.weight": torch.ones(48, 32, dtype=torch.int8)},
        {f"{UP}.weight": torch.ones(48, 32).to(torch.float8_e4m3fn)},
        {f"{UP}.weight": torch.ones(48, 4, dtype=torch.int32)},  # packed, so that its shape does not fit
        {f"{UP}.weight_scale": torch.ones(48, 1)},
        {f"{UP}.weight_scale_inv": torch.ones(1)},
    ],
)
def test_quantisation_that_only_the_weights_show_is_refused(folder, weights):
    add_weights(folder, weights)
    with pytest.raises(ModelError, match=f"quantised: .*{UP}"):
        interp.load_model(folder)


@pytest.mark.parametrize("index", ["model.safetensors.index.json", "pytorch_model.bin.index.json"])
def test_every_shard_is_looked_into(folder, index):
    weights, write = weights_of(folder), save_file if "safetensors" in index else torch.save
    (folder / "model.safetensors").unlink()
    first, second = (f"{part}.{index.split('.')[1]}" for part in "ab")
    write({f"{UP}.weight": weights.pop(f"{UP}.weight").to(torch.int8)}, folder / second)
    write(weights, folder / first)
    places = dict.fromkeys(weights, first) | {f"{UP}.weight": second}
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    with pytest.raises(ModelError, match="stored as int8"):
        interp.load_model(folder)


def test_a_file_that_the_config_names_is_looked_into(folder):
    add_weights(folder, {f"{UP}.weight": torch.ones(48, 32, dtype=torch.int8)})
    (folder / "model.safetensors").rename(folder / "other.safetensors")
    change_config(folder, transformers_weights="other.safetensors")
    with pytest.raises(ModelError, match="stored as int8"):
        interp.load_model(folder)


@pytest.mark.parametrize("key", [f"{UP}.bias", "lm_head.bias", "model.layers.3.input_layernorm.weight", "soft_prompt"])
def test_a_weight_that_would_be_dropped_is_refused(folder, key):
    add_weights(folder, {key: torch.ones(48)})
    with pytest.raises(ModelError, match=f"no place, such as {key}"):
        interp.load_model(folder)


def test_old_masks_and_other_heads_change_nothing(folder, model):
    add_weights(folder, {"model.layers.0.attn.bias": torch.ones(1, 1, 8, 8, dtype=torch.uint8)})
    add_weights(folder, {"v_head.summary.weight": torch.ones(1, 32)})
    with pytest.warns(InterpWarning, match="beside its language model, such as v_head"):
        loaded = interp.load_model(folder, device="cpu")
    assert torch.equal(interp.logits(loaded, ["12+3"]), interp.logits(model, ["12+3"]))


def test_weights_saved_from_a_wrapper_are_named_as_that(folder):
    save_file({f"module.{name}": one for name, one in weights_of(folder).items()}, folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"wrapper around the language model.*'module\.'"):
        interp.load_model(folder)


@pytest.mark.parametrize(("kind", "inner"), [(LlavaConfig, "llama"), (Mistral3Config, "mistral")])
def test_a_checkpoint_that_wraps_its_language_model_is_named_as_that(tmp_path, kind, inner):
    kind(architectures=[kind.__name__.replace("Config", "ForConditionalGeneration")]).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=f"wraps a {inner} language model"):
        interp.load_model(tmp_path)


@pytest.mark.parametrize(
    ("name", "dtype"), [("gpt2", "float32"), ("mistral", "bfloat16"), ("mixtral", "float32"), ("jamba", "float32")]
)
def test_a_loaded_model_survives_a_write_into_its_file(tmp_path, name, dtype):
    tiny.hugging_face(zoo.save(name, tmp_path)).to(getattr(torch, dtype)).save_pretrained(tmp_path)
    model, file = interp.load_model(tmp_path, dtype=dtype, device="cpu"), tmp_path / "model.safetensors"
    before = interp.logits(model, ["12+3"])
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert torch.equal(interp.logits(model, ["12+3"]), before)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is told to drop the pages")
def test_a_copied_weight_is_not_held_twice(tmp_path):
    save_file({"large": torch.ones(2**22), "kept": torch.ones(1)}, tmp_path / "weights")
    stored = load_file(tmp_path / "weights")  # `kept` keeps the file mapped, as the weights that are still to come do
    module = torch.nn.ParameterList([stored["large"]])
    detach_from_files(module)
    (mapping,) = (one for one in psutil.Process().memory_maps() if one.path == str(tmp_path / "weights"))
    assert mapping.rss < 2**22 and module[0].sum() == 2**22


@pytest.mark.parametrize("name", ["gemma", "gpt2", "bloom", "qwen2", "olmo3", "gpt_neo"])
def test_the_memory_check_counts_all_that_is_held(tmp_path, monkeypatch, name):
    model = interp.load_model(zoo.save(name, tmp_path, tie_word_embeddings=True), device="cpu")
    tensors = [one for part in parts_of(model) for one in (*part.parameters(), *part.buffers())]
    held = sum({one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors}.values())
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=int(0.99 * held)))
    with pytest.raises(ModelError, match="GB of main memory"):
        interp.load_model(tmp_path, device="cpu")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=int(1.3 * held)))
    interp.load_model(tmp_path, device="cpu")


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """A hub on loopback that serves `folder`. A request whose path holds a key of this dict fails with its value."""
    failures = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = folder / self.path.rpartition("/")[2]
            found = (200, "") if file.is_file() else (404, "EntryNotFound")
            status, code = next((failure for key, failure in failures.items() if key in self.path), found)
            body = file.read_bytes() if status == 200 else b""
            self.send_response(status)
            headers = {"X-Repo-Commit": "c" * 40, "ETag": f'"{hashlib.sha256(body).hexdigest()}"', "X-Error-Code": code}
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {"HF_HUB_OFFLINE": False, "ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "hub")}
        settings |= {"HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}"}
        for name, value in (settings | {"HF_HUB_DISABLE_TELEMETRY": True}).items():
            monkeypatch.setattr(constants, name, value)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.setenv(name, "127.0.0.1")
        monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "1")
        monkeypatch.setattr("time.sleep", lambda _: None)
        yield failures
        server.shutdown()


@pytest.mark.parametrize(
    ("path", "failure", "message"),
    [
        ("/", (502, ""), r"config\.json .* hub is down or busy \(HTTP 502\)"),
        ("/", (429, ""), "hub is down or busy"),
        ("/tokenizer", (503, ""), r"tokenizer\.json .* hub is down"),
        ("/model.safetensors", (500, ""), r"model\.safetensors .* hub is down"),
        ("/", (404, "RepoNotFound"), "spelling"),
        ("/", (403, "GatedRepo"), "gated"),
        ("/config.json", (404, "EntryNotFound"), r"has no config\.json"),
    ],
)
def test_a_failure_of_the_hub_is_named(hub, path, failure, message):
    hub[path] = failure
    with pytest.raises(ModelError, match=message):
        interp.load_model("some/checkpoint")


def test_a_tokenizer_file_that_the_hub_withholds_is_not_replaced_by_its_vocabulary(hub, folder):
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    hub["/tokenizer.json"] = 503, ""
    with pytest.raises(ModelError, match=r"tokenizer\.json .* hub is down"):
        interp.load_model("some/checkpoint")
    hub["/tokenizer.json"] = 404, "EntryNotFound"
    interp.load_model("some/checkpoint")
