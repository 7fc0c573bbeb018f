"""The manual's links lead somewhere, and its examples run."""

import os
import re
import shlex
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from lightning_lora.auditing import DEFAULT_MODELS
from lightning_lora.cli import main
from tests.helpers import ROOT, runs, tiny
from tests.helpers.audited_runs import edit_table
from tests.helpers.processes import on_two_ranks

PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for pattern in ("README.md", "CONTRIBUTING.md", "docs/*.md")
    for path in sorted(ROOT.glob(pattern))
}
# Commands in a `bash` block are run. Those in an `sh` block are not, for they need a real model or a cluster.
EXAMPLE_BLOCK = re.compile(r"^```python|^```bash\n((?!```).*\n)*lightning-lora", re.MULTILINE)
PAGES_WITH_EXAMPLES = [page for page, text in PAGES.items() if EXAMPLE_BLOCK.search(text)]

# The architecture of the tiny model that stands in for each model that the manual names.
STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "HuggingFaceTB/SmolLM2-135M": "llama",
    "EleutherAI/pythia-70m": "gpt_neox",
    "openai-community/gpt2": "gpt2",
    "distilbert/distilgpt2": "llama",
    "google/flan-t5-small": "t5",
    "sentence-transformers/all-MiniLM-L6-v2": "bert",
}
NATIVE_MODULE = re.compile(r"\b(LoRA\w+|Distiller|\w+LanguageModel)\(")


def heading_anchors(path):
    """Return the anchors that GitHub gives to the headings of a Markdown file."""
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8").lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_the_manuals_links_lead_somewhere():
    for page, text in PAGES.items():
        path = ROOT / page
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = path.parent / file if file else path
            assert target.is_file(), (page, file)
            if anchor:
                assert anchor in heading_anchors(target), page


def write_example_data():
    """Write the files that the examples read into the working folder."""
    for name, rows in (("train", 12), ("validation", 3), ("test", 4), ("unwanted", 2)):
        tiny.write_jsonl(Path(f"{name}.jsonl"), tiny.records(rows, seed=rows))
    tiny.write_jsonl(Path("pairs.jsonl"), tiny.pairs(12))
    Path("labelled.csv").write_text("text,label\n" + "good,yes\nbad,no\n" * 5)
    Path("checked.csv").write_text("text,label\ngood,yes\nfine,yes\n")
    Path("input.txt").write_text("ROMEO: some words.\n" * 20)


def find_examples(text):
    """Yield a page's Python blocks and ``lightning-lora`` commands as ``(language, code)``, without the demo."""
    for language, block in re.findall(r"```(bash|python)\n(.*?)```", text.replace("\\\n", ""), re.DOTALL):
        if language == "python":
            yield language, block
            continue
        for line in block.splitlines():
            if line.startswith("lightning-lora") and "demo" not in line:
                yield language, line


def saves_weights(examples):
    """Return whether the examples fit one of this package's modules, which save their weights in the run's folder."""
    if any(code.startswith("lightning-lora fit") and "--help" not in code for _, code in examples):
        return True
    python = "\n".join(code for language, code in examples if language == "python")
    return ".fit(" in python and bool(NATIVE_MODULE.search(python))


def _command_in(folder, *arguments):
    os.chdir(folder)
    runs.command(*arguments)


def run_command_line(line):
    """Run a command in the working folder, on two CPU ranks if it asks for several devices."""
    arguments = shlex.split(line, comments=True)[1:]
    if "--trainer.devices" in line:
        on_two_ranks(_command_in, Path.cwd(), *arguments, "--trainer.accelerator=cpu")
    else:
        main(arguments)


@pytest.mark.usefixtures("command_line")
@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES)
def test_the_examples_in_the_docs_run(page, bases, monkeypatch):
    """A page's examples run in order, in one folder and one namespace, on tiny models."""
    write_example_data()
    text = PAGES[page]
    for name, architecture in STAND_INS.items():
        text = text.replace(name, bases[architecture])
    for kind, name in DEFAULT_MODELS.items():
        monkeypatch.setitem(DEFAULT_MODELS, kind, bases[STAND_INS[name]])
    examples = list(find_examples(text))
    assert examples

    namespace = {}
    for language, code in examples:
        if language == "python":
            exec(code, namespace)
        else:
            run_command_line(code)
    has_weights = any(any(Path("lightning_logs").glob(f"version_*/{name}")) for name in ("adapter", "model"))
    assert has_weights == saves_weights(examples)


@pytest.mark.usefixtures("command_line")
@pytest.mark.parametrize("name", ["clean_a_table", "your_own_module"])
def test_the_notebooks_run_and_show_their_results(name, tmp_path):
    """A notebook runs in a Jupyter kernel, on a tiny model that is saved under the real one's name."""
    tiny.save_model(tmp_path / DEFAULT_MODELS["classifier"], "bert")
    notebook = nbformat.read(ROOT / f"examples/{name}.ipynb", as_version=4)
    NotebookClient(notebook).execute(cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "Embedding rows with the frozen model" in printed
    assert "audit/report.html" in printed
    assert "\x1b[A" not in printed  # A cell cannot move its cursor up, so each update of a bar would take a line.
    assert any("Flagged: " in output.get("data", {}).get("text/html", "") for output in outputs)


@pytest.mark.usefixtures("command_line")
def test_the_tutorials_commands_run(bases):
    """The demo preset names its own model, so the tiny one is added to the commands that load the preset."""
    commands = re.findall(r"```sh\n(lightning-lora .*)\n```", PAGES["docs/tutorial.md"])
    tiny_model = f"--config demo --model.model_name_or_path {bases['llama']} --model.max_new_tokens 2"
    for command in commands:
        if " repair " in command:  # A random model flags no row.
            edit_table("lightning_logs/version_0/audit/rows.csv", flagged=dict.fromkeys(range(5), 1))
        run_command_line(command.replace("--config demo", f"{tiny_model} --data.max_rows 24"))
    assert [command.split()[1] for command in commands] == ["preview", "fit", "generate", "ask", "repair", "retrain"]
    assert len(Path("repaired.jsonl").read_text().splitlines()) == 295
