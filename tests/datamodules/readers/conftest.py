import pytest

from lightning_lora.datamodules.io import limits, read


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    """Writes a file in a folder of its own. The module's scope lets hypothesis use it."""

    def write(name, content):
        path = tmp_path_factory.mktemp("rows") / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture(scope="module")
def records():
    def records(source, option="data.train", **options):
        return list(read(source, option, **options).records())

    return records


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("LIGHTNING_LORA_CACHE", str(folder))
    return folder


@pytest.fixture
def short_rows(cache, monkeypatch):
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 1000)
