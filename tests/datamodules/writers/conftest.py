import pytest

from lightning_lora.datamodules.io import write_rows


@pytest.fixture
def rewritten(tmp_path_factory):
    """The bytes that are left of a file without the rows ``dropped``."""

    def rewritten(name, content, dropped, text_unit="line"):
        folder = tmp_path_factory.mktemp("rows")
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        write_rows(folder / name, lambda row: row not in dropped, folder / "new" / name, text_unit)
        return (folder / "new" / name).read_bytes()

    return rewritten
