"""The ``ask`` command, which runs ``influence`` with a run's options and weights, on new queries.

A *query* is a prompt, perhaps with an answer, on which the training rows' influence is measured. A *store* is a folder
in which a run has saved the gradients of its training rows.
"""

from pathlib import Path

from lightning_lora.cli.arguments import INFLUENCE_CLASS, merge_configs
from lightning_lora.cli.commands import influence
from lightning_lora.cli.parser import run_command
from lightning_lora.cli.saved_run import SavedRun
from lightning_lora.cli.usage import model_usage
from lightning_lora.errors import InputError


def main(args: list[str]) -> None:
    """Run the command on the arguments that follow its name."""
    options, other_args = model_usage("ask").run_parser().parse_known_args(args)
    if not options.prompt and options.queries is None:
        raise InputError("There is nothing to ask. Give --prompt or --queries.")
    run = SavedRun.open(Path(options.run).expanduser())
    scoring_options = {
        "prompt": options.prompt,
        "response": options.response,
        "correction": options.correction,
        "queries": options.queries,
        "query_kind": "unwanted" if options.unwanted else "trusted",
        "store": run.gradient_store(),  # Without a store, the gradients are computed again.
        "flag": None,  # The number of rows that the run was told to flag does not carry over.
        "audit": False,  # The question is which rows bear on these queries, and not which rows are wrong.
    }
    # The values of `None` remove the run's GradientCapture and DataAudit, if it had them.
    scoring = {
        "gradients": None,
        "audit": None,
        "influence": {"class_path": INFLUENCE_CLASS, "init_args": scoring_options},
    }
    run_command(influence.COMMAND, other_args, merge_configs(run.config, run.weights_config(), scoring))
