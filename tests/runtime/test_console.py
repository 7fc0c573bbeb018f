import io

from lightning_lora.runtime.console import print_paragraph


def test_text_that_the_terminal_cannot_encode_is_escaped(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii", newline="")
    monkeypatch.setattr("sys.stdout", terminal)
    print_paragraph("café")
    assert terminal.buffer.getvalue() == b"\ncaf\\xe9\n"
