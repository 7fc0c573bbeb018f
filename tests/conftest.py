import os

# Before transformers is imported. bitsandbytes would look for a kernel on the Hub.
os.environ["HF_HUB_OFFLINE"] = "1"

import pytest
import torch
import transformers
from hypothesis import settings

from tests.helpers import tiny

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
transformers.logging.disable_progress_bar()
# The models are too small to gain from threads, and several processes share the cores in some tests.
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["LIGHTNING_LORA_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _clean_environment():
    """Lightning keeps the seed and the process layout in environment variables."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    """An architecture's name -> the folder of a tiny model."""

    class Bases(dict):
        def __missing__(self, name):
            self[name] = tiny.save_model(tmp_path_factory.mktemp(name), name)
            return self[name]

    return Bases()


@pytest.fixture(scope="session")
def base(bases):
    return bases["llama"]


@pytest.fixture(scope="session", params=tiny.KINDS)
def kind(request, bases):
    """Each kind of model in turn."""
    return tiny.KINDS[request.param]._replace(base=bases[tiny.KINDS[request.param].base])


@pytest.fixture(scope="session")
def train_file(tmp_path_factory):
    return tiny.write_jsonl(tmp_path_factory.mktemp("rows") / "train.jsonl", tiny.records(21))


@pytest.fixture(scope="session")
def validation_file(tmp_path_factory):
    return tiny.write_jsonl(tmp_path_factory.mktemp("rows") / "validation.jsonl", tiny.records(5, seed=1))


@pytest.fixture(scope="session")
def batch(train_file):
    return tiny.on_device(tiny.rows_of(train_file).batch(range(5)))
