"""The presets that ``--config NAME`` finds, and the demo's data."""

from pathlib import Path

__all__: list[str] = []

FOLDER = Path(__file__).parent


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(FOLDER.glob("*.yaml"))}
