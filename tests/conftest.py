"""Fixtures that every test may use."""

import os
import sys

import pytest
from matplotlib.layout_engine import ConstrainedLayoutEngine

from tests.helpers import tiny

pytest_plugins = ["tests.helpers.browser", "tests.helpers.plugin"]


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keep the tests, and the session's other fixtures, out of the user's cache."""
    os.environ["LIGHTNING_LORA_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def _small_cache(tmp_path_factory):
    """Give each test file an empty cache, because writing an entry takes time in proportion to the others."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIGHTNING_LORA_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _clean_environment():
    """Restore the environment variables, in which Lightning keeps the seed and the process layout."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def command_line(tmp_path, monkeypatch):
    """Work in ``tmp_path``, and hide pytest's own arguments from LightningCLI."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["lightning-lora"])


@pytest.fixture
def quick_plots(monkeypatch):
    """Draw plots without fitting their margins, which takes longer than a tiny round of training.

    This is for tests that make many plots and look at none.
    """
    monkeypatch.setattr(ConstrainedLayoutEngine, "execute", lambda self, figure: None)


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    """The folder of a tiny model for each architecture's name. A model is saved when it is first asked for."""

    class Bases(dict):
        def __missing__(self, name):
            self[name] = tiny.save_model(tmp_path_factory.mktemp(name), name)
            return self[name]

    return Bases()


@pytest.fixture(scope="session")
def base(bases):
    """The folder of a tiny Llama."""
    return bases["llama"]


# With a wider scope, pytest would order all tests by kind, and so set up each file's fixtures several times.
@pytest.fixture(scope="module", params=tiny.KINDS)
def kind(request, bases):
    """Each ``tiny.ModelKind`` in turn, with a saved model's folder as its ``base``."""
    kind = tiny.KINDS[request.param]
    return kind._replace(base=bases[kind.base])


@pytest.fixture(scope="session")
def train_file(tmp_path_factory):
    """A JSONL file of 21 rows."""
    return tiny.write_jsonl(tmp_path_factory.mktemp("rows") / "train.jsonl", tiny.records(21))


@pytest.fixture(scope="session")
def validation_file(tmp_path_factory):
    """A JSONL file of 5 other rows."""
    return tiny.write_jsonl(tmp_path_factory.mktemp("rows") / "validation.jsonl", tiny.records(5, seed=1))


@pytest.fixture(scope="session")
def batch(train_file):
    """A causal model's batch of the first five training rows."""
    return tiny.on_device(tiny.load_rows(train_file).batch(range(5)))
