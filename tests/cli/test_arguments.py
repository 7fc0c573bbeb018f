from functools import wraps
from operator import getitem
from typing import Optional

import pytest
from jsonargparse import ArgumentParser

from lightning_lora.callbacks import ActiveLearning
from lightning_lora.cli import main
from lightning_lora.datamodules import PromptDataModule

pytestmark = pytest.mark.usefixtures("command_line")


@pytest.mark.parametrize(
    ("option", "typed", "meant"),
    [
        ("validation", "0.1", 0.1),
        ("validation", "0.1.jsonl", "0.1.jsonl"),
        ("train", "[a.jsonl,b.jsonl]", ["a.jsonl", "b.jsonl"]),
        *(("train", name, name) for name in ("*.jsonl", "[ab].jsonl", "#1.csv")),
        *(("text_column", name, name) for name in ("#1 String", "[text]", "a: b", "2019")),
        ("text_column", "null", None),
        *(
            ("template", text, text)
            for text in (r"Q: {prompt}\nA: {response}", "Q: {prompt}\nA: {response}", "### {prompt}")
        ),
    ],
)
def test_an_option_arrives_as_meant_also_by_way_of_a_saved_config(
    base, tmp_path, monkeypatch, capsys, option, typed, meant
):
    given, original = [], PromptDataModule.__init__

    @wraps(original)
    def record(self, **options):
        given.append(options[option])
        original(self)

    monkeypatch.setattr(PromptDataModule, "__init__", record)
    args = ["preview", "--model.model_name_or_path", base, f"--data.{option}={typed}"]
    with pytest.raises(SystemExit):
        main([*args, "--print_config"])
    (tmp_path / "config.yaml").write_text(capsys.readouterr().out)
    for command in (args, ["preview", "--config", str(tmp_path / "config.yaml")]):
        with pytest.raises(SystemExit):  # The recorder passes on no rows.
            main(command)
    assert given == [meant] * 2


def test_a_count_of_rows_stays_a_whole_number_whatever_unions_python_has_cached():
    for _ in range(200):  # This pushes every earlier union out of the cache.
        getitem(Optional, type("Other", (), {}))
    getitem(Optional, float | int | None)
    parser = ArgumentParser()
    parser.add_class_arguments(ActiveLearning)
    options = parser.parse_args(["--initial_size=1", "--budget=1.0"])
    assert (type(options.initial_size), type(options.budget)) == (int, float)
