"""Models, adapters and tokenizers from the Hub, which is a server on this machine here."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, hf_api
from peft import PeftConfig
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import PreTrainedModel

from lightning_lora import Distiller, LoRACausalLM
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.datamodules.io.hf_datasets import HubName
from lightning_lora.errors import InputError
from lightning_lora.models.export import read_metadata
from tests.helpers import tiny
from tests.helpers.runs import command


def _commit(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


class _Hub(BaseHTTPRequestHandler):
    """Serves the folders in ``server.folders``, whose keys are a repository's name and a revision."""

    def do_GET(self):
        parts = urlsplit(self.path).path.strip("/").split("/")
        is_api = parts[0] == "api"
        owner, name, action, revision, *file = [*parts[2 * is_api :], "revision", "main"][
            : max(4, len(parts) - 2 * is_api)
        ]
        revisions = {key[1]: folder for key, folder in self.server.folders.items() if key[0] == f"{owner}/{name}"}
        folder = (revisions | {_commit(each): each for each in revisions.values()}).get(revision)
        if folder is None:
            code = "GatedRepo" if name == "gated" else "RepoNotFound"
            self._answer(401 if name == "gated" else 404, b"{}", {"X-Error-Code": code})
        elif is_api:
            self._answer(200, json.dumps(self._listing(f"{owner}/{name}", folder, action, file)).encode(), {})
        elif (path := Path(folder, *file)).is_file():
            content = path.read_bytes()
            self._answer(200, content, {"X-Repo-Commit": _commit(folder), "ETag": hashlib.sha1(content).hexdigest()})
        else:
            self._answer(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": _commit(folder)})

    do_HEAD = do_GET

    def log_message(self, *_arguments):
        pass

    def _listing(self, name, folder, action, subfolder):
        files = [] if subfolder else list(Path(folder).iterdir())
        if action == "tree":
            return [
                {
                    "type": "file",
                    "path": file.name,
                    "size": file.stat().st_size,
                    "oid": hashlib.sha1(file.read_bytes()).hexdigest(),
                }
                for file in files
            ]
        return {"id": name, "sha": _commit(folder), "siblings": [{"rfilename": file.name} for file in files]}

    def _answer(self, status, content, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)


@pytest.fixture(scope="module")
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as server:
        server.folders = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    """The folders that the Hub serves, with every request of ``huggingface_hub`` sent to that server."""
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.chdir(tmp_path)
    server.folders.clear()
    return server.folders


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("owner/gated", r"huggingface\.co/owner/gated, and log in with `hf auth login`"),
        ("owner/secret", "private.*hf auth"),
    ],
)
@pytest.mark.parametrize("option", ["model_name_or_path", "adapter", "tokenizer"])
def test_a_refused_repository_says_how_to_get_access(hub, option, name, advice):
    def load():
        if option == "tokenizer":
            PromptDataModule(tiny.records(2), tokenizer=name).setup()
        else:
            LoRACausalLM(**{option: name}).configure_model()

    with pytest.raises(InputError, match=advice):
        load()


def test_an_adapter_on_the_hub_loads_like_its_folder_and_keeps_its_name(hub, base, batch, tmp_path):
    trained = tiny.built_module(base)
    trained.export(tmp_path / "exported")
    (tmp_path / "exported/training_args.bin").write_bytes(b"a pickle")
    hub["owner/adapter", "v1"] = tmp_path / "exported"
    loaded = LoRACausalLM(adapter="owner/adapter@v1")
    loaded.configure_model()
    assert_close(loaded.to(tiny.DEVICE).eval().row_losses(batch), trained.row_losses(batch))
    assert loaded.hparams.adapter == "owner/adapter@v1"
    assert not list((tmp_path / "hub").rglob("*.bin"))


def test_an_adapter_keeps_to_its_bases_commit_once_the_base_has_changed(hub, base, tmp_path):
    changed = shutil.copytree(base, tmp_path / "changed")
    weights = load_file(changed / "model.safetensors")
    save_file({name: weight + 1 for name, weight in weights.items()}, changed / "model.safetensors")
    hub["owner/base", "main"] = base
    tiny.built_module("owner/base").export(tmp_path / "adapter")
    assert read_metadata(tmp_path / "adapter")["base_commit"] == _commit(base)

    hub["owner/base", "old"] = base
    hub["owner/base", "main"] = changed
    with pytest.raises(InputError, match=f"owner/base@{_commit(base)} names the weights"):
        LoRACausalLM(adapter="adapter", revision="main").configure_model()
    LoRACausalLM(adapter="adapter").configure_model()
    assert PeftConfig.from_pretrained("adapter").revision == _commit(base)


@pytest.mark.usefixtures("command_line")
def test_a_whole_model_on_the_hub_keeps_its_template_and_its_card_keeps_the_base(hub, base, train_file, tmp_path):
    hub["owner/base", "main"] = base
    tiny.trainer(".").fit(LoRACausalLM("owner/base"), PromptDataModule(train_file, template="Q: {prompt} {response}"))
    command("export", "--model.adapter=version_0/adapter", "--merge", "--output=merged")
    hub["owner/merged", "main"] = tmp_path / "merged"
    assert LoRACausalLM("owner/merged").data_settings.template == "Q: {prompt} {response}"
    command("export", "--model.model_name_or_path=owner/merged", "--output=again")
    card = (tmp_path / "again/README.md").read_text()
    assert card == (tmp_path / "merged/README.md").read_text()
    assert f"`owner/base`, at the revision `{_commit(base)}`" in card


def test_a_teacher_and_a_tokenizer_take_a_revision(hub, bases):
    hub["owner/model", "main"] = bases["llama"]
    hub["owner/model", "other"] = bases["gpt2"]
    hub["owner/tokenizer", "v2"] = bases["llama"]
    assert Distiller(bases["llama"], teacher="owner/model@other").teacher.config.model_type == "gpt2"
    assert (
        tiny.load_rows(tiny.records(2), tokenizer="owner/tokenizer@v2").tokenizer.name_or_path == "owner/tokenizer@v2"
    )


def test_a_data_set_takes_a_revision():
    name = HubName.parse("owner/rows@refs/pr/1:small:train[:5]")
    assert name == HubName("owner/rows", "small", "train[:5]", "refs/pr/1")
    assert HubName.parse(str(name)) == name


@pytest.mark.skipif(not hasattr(PreTrainedModel, "set_use_kernels"), reason="This transformers has no Hub kernels.")
def test_kernels_from_the_hub_are_never_asked_for(base, monkeypatch):
    asked = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda _model, use, *_, **__: asked.append(use))
    tiny.built_module(base)
    assert asked == [False]


def test_flash_attention_in_float32_is_refused_before_the_weights_are_loaded(base, tmp_path, train_file, monkeypatch):
    monkeypatch.setattr(LoRACausalLM, "check_options", lambda _module: None)  # FlashAttention is not installed here.
    module = LoRACausalLM(base, attn_implementation="flash_attention_2")
    with pytest.raises(InputError, match=r"needs 16 bits, and trainer\.precision is 32-true"):
        tiny.trainer(tmp_path).fit(module, PromptDataModule(train_file))
    assert not hasattr(module, "model")
