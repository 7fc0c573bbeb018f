"""The cache is private, holds no unused column after a job, and stays within its limit."""

import stat

import pytest

from lightning_lora.cache import entries
from lightning_lora.cli import main
from lightning_lora.errors import InputError
from tests.helpers import tiny


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTNING_LORA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def job(tmp_path):
    """Writes a file, and tokenises it. The job runs for as long as its rows are kept."""

    def job(name, response="a", **unused):
        return tiny.load_rows(tiny.write_jsonl(tmp_path / name, [{"prompt": "k?", "response": response, **unused}]))

    return job


def keys():
    return {entry.path.name for entry in entries.find_entries()}


def modes(folder):
    return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (folder, *folder.rglob("*"))}


def test_new_entries_and_older_ones_are_private(cache, job):
    for name in ("rows/v1/0123456789abcdef.arrow", "labels/0123456789abcdef.json", "pieces/0123456789abcdef/a.bin"):
        (cache / name).parent.mkdir(parents=True)
        (cache / name).write_text("older")
    rows = job("a.jsonl")
    assert modes(cache) == {(True, 0o700), (False, 0o600)}
    assert rows.ids


def test_a_folder_with_other_uses_keeps_its_permissions_and_its_files(cache, job):
    others = [cache / "notes.txt", cache / "tokens/train_0.bin", cache / "rows/v2/0123456789abcdef.csv"]
    for path in others:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    cache.chmod(0o755)
    job("a.jsonl")
    main(["cache", "clear"])
    assert {path for path in cache.rglob("*") if path.is_file()} == set(others)
    assert stat.S_IMODE(cache.stat().st_mode) == 0o755


def test_an_unused_column_goes_with_the_last_job_and_the_tokens_stay(cache, job):
    def has_secret():
        return any(b"secret" in path.read_bytes() for path in cache.rglob("*") if path.is_file())

    first, second = job("a.jsonl", email="secret"), job("a.jsonl", email="secret")
    del first
    assert next(second.table.records())["email"] == "secret"
    del second
    assert not has_secret()
    assert [entry.path.parent.name for entry in entries.find_entries()] == ["tokens"]


def test_what_a_killed_job_left_is_removed(cache, job):
    (cache / "rows/v2").mkdir(parents=True)
    for name in ("0123456789abcdef.arrow", "0123456789abcdef.temporary", ".fedcba9876543210.arrow.77.part"):
        (cache / "rows/v2" / name).write_text("secret")
    job("a.jsonl")
    assert len(keys()) == 2


def test_an_edited_file_replaces_its_entries_once_no_job_needs_them(job):
    job("other.jsonl", "other")
    other, running = keys(), job("a.jsonl")
    for edit in "bcd":
        job("a.jsonl", edit)
    assert len(keys()) == 6
    assert next(running.table.records())["response"] == "a"
    del running
    job("a.jsonl", "e")
    assert len(keys()) == 4
    assert other < keys()


def test_the_least_recently_used_go_beyond_the_limit(job, monkeypatch):
    job("a.jsonl", "a")
    first, size = keys(), sum(entry.size for entry in entries.find_entries())
    job("b.jsonl", "b")
    second = keys() - first
    job("a.jsonl", "a")
    monkeypatch.setenv("LIGHTNING_LORA_CACHE_GB", str((2 * size + 20) / 1e9))
    job("c.jsonl", "c")
    assert first < keys()
    assert not second & keys()


def test_neither_the_limit_nor_clearing_takes_what_a_job_needs(job, monkeypatch, capsys):
    monkeypatch.setenv("LIGHTNING_LORA_CACHE_GB", "0")
    running = job("a.jsonl")
    needed = keys()
    job("b.jsonl", "b")
    main(["cache", "clear"])
    assert keys() == needed
    assert "in 2 entries, which running jobs need" in capsys.readouterr().out
    assert len(list(running.table.records())) == 1


def test_a_bad_limit_is_refused(job, monkeypatch):
    monkeypatch.setenv("LIGHTNING_LORA_CACHE_GB", "10GB")
    with pytest.raises(InputError, match="LIGHTNING_LORA_CACHE_GB is '10GB'"):
        job("a.jsonl")
