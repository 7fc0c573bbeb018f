import pytest

from lightning_lora.datamodules.io import CellEdits, limits, read_table, write_rows


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    """A function that writes a file in a folder of its own. The module's scope lets hypothesis use it."""

    def write(name, content):
        path = tmp_path_factory.mktemp("rows") / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture(scope="module")
def records():
    """A function that reads all the records of a source."""

    def records(source, option="data.train", **options):
        return list(read_table(source, option, **options).records())

    return records


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """An empty cache folder for this test alone."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("LIGHTNING_LORA_CACHE", str(folder))
    return folder


@pytest.fixture
def short_rows(cache, monkeypatch):
    """Lower the limit on a row's length to 1,000 characters."""
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 1000)


@pytest.fixture
def rewritten(tmp_path_factory):
    """A function that returns the bytes that are left of a file without the rows ``dropped``, and with ``labels``."""

    def rewritten(name, content, dropped, text_unit="line", labels=None, column="label"):
        folder = tmp_path_factory.mktemp("rows")
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        edits = [CellEdits(column, labels)] if labels else []
        write_rows(folder / name, lambda row: row not in dropped, folder / "new" / name, text_unit, edits)
        return (folder / "new" / name).read_bytes()

    return rewritten
