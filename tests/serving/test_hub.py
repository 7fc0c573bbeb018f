"""Uploads, to a mock of the Hub."""

from pathlib import Path

import pytest
from huggingface_hub import constants

from lightning_lora import LoRAPreferenceLM
from lightning_lora.datamodules import PreferenceDataModule
from lightning_lora.serving import hub as hub_module
from tests.helpers import tiny
from tests.helpers.mock_hub import TOKEN, running_hub
from tests.helpers.runs import command

ADAPTER = "--model.adapter=version_0/adapter"


@pytest.fixture
def hub(monkeypatch, command_line):
    with running_hub() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", "no token")
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server


@pytest.fixture(autouse=True)
def _trained(base, command_line):
    rows = [pair | {"prompt": "secret"} for pair in tiny.pairs(4)]
    tiny.trainer(".").fit(tiny.module(base, cls=LoRAPreferenceLM), PreferenceDataModule(rows))
    Path("version_0/adapter/notes.txt").write_text("secret")


def refusal(capsys, *options):
    with pytest.raises(SystemExit):
        command("export", ADAPTER, *options)
    return capsys.readouterr().err


def test_an_upload_is_private_and_has_only_the_models_files(hub, base, tmp_path, capsys):
    command("export", ADAPTER, "--merge", "--push_to_hub=tuned")
    assert f"{hub.address}/user/tuned, which is private" in capsys.readouterr().out
    repo = hub.repos["user/tuned"]
    assert repo["private"]
    assert repo["files"].keys() - {".gitattributes"} == {
        *("README.md", "config.json", "generation_config.json", "lightning_lora.json", "model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json"),
    }
    content = b"".join(repo["files"].values())
    assert not any(text.encode() in content for text in ("secret", base, str(tmp_path)))
    assert b'folder = "user/tuned"' in repo["files"]["README.md"]

    command("export", ADAPTER, "--merge", "--push_to_hub=team/open", "--public", "--output=kept")
    assert not hub.repos["team/open"]["private"]
    assert hub.repos["team/open"]["files"]["model.safetensors"] == Path("kept/model.safetensors").read_bytes()


def test_an_adapter_replaces_an_earlier_model_and_keeps_other_files(hub, monkeypatch):
    command("export", ADAPTER, "--merge", "--push_to_hub=tuned")
    files = hub.repos["user/tuned"]["files"]
    files["LICENSE"] = b""
    monkeypatch.setattr(hub_module, "is_local", lambda name: False)  # The tests have no base on the Hub.
    command("export", ADAPTER, "--push_to_hub=tuned")
    assert files.keys() >= {"adapter_model.safetensors", "adapter_config.json", "LICENSE"}
    assert files.keys().isdisjoint({"model.safetensors", "config.json", "notes.txt"})


def test_an_unsafe_or_impossible_upload_is_refused_before_anything_is_written(hub, capsys, monkeypatch):
    repos = {"user/open": {"private": False, "files": {}}, "user/other": {"private": True, "files": {"a.txt": b""}}}
    hub.repos.update({name: repo | {"files": dict(repo["files"])} for name, repo in repos.items()})
    merged = ("--merge", "--output=out")
    assert "which is public. Add --public" in refusal(capsys, *merged, "--push_to_hub=open")
    assert "did not upload, such as a.txt" in refusal(capsys, *merged, "--push_to_hub=other")
    assert "OWNER/NAME" in refusal(capsys, *merged, "--push_to_hub=a/b/c")
    assert "local folder" in refusal(capsys, "--push_to_hub=new")
    assert "--output is not set" in refusal(capsys, "--output=")
    assert "without --push_to_hub" in refusal(capsys, *merged, "--public")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    assert "403" in refusal(capsys, *merged, "--push_to_hub=new")
    monkeypatch.delenv("HF_TOKEN")
    assert "not logged in" in refusal(capsys, *merged, "--push_to_hub=new")
    assert hub.repos == repos
    assert not Path("out").exists()
