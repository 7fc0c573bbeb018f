"""What each command does and which options it takes. Nothing here imports torch, so that ``--help`` is quick.

A command has an entry in ``USAGE``, and a module of the same name in ``commands/`` with a function ``main``.
"""

from argparse import ArgumentParser
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Option:
    """An option of one command. A ``bool`` option may be given without a value, which means true."""

    flag: str
    help: str
    type: Any = str | None
    default: Any = None
    metavar: str | None = None
    is_required: bool = False

    @property
    def name(self) -> str:
        """The key under which the parsed value is found."""
        return self.flag.removeprefix("--")


@dataclass(frozen=True)
class Usage:
    """The name and purpose of a command. A command that needs no model parses its own options."""

    name: str
    summary: str

    def parser(self, **settings: Any) -> ArgumentParser:
        """Return an empty parser that carries the command's name and purpose."""
        return ArgumentParser(f"lightning-lora {self.name}", description=self.summary, allow_abbrev=False, **settings)


@dataclass(frozen=True)
class ModelUsage(Usage):
    """A command that builds a model, a datamodule and a Trainer from the options that they all share.

    Attributes:
        options: The command's own options, which a config file may hold too.
        run_options: For a command that starts with the folder ``RUN`` of an earlier run, its options about that run.
        folder_help: For a command that starts with a ``FOLDER`` of a federation, what that folder is.
    """

    options: tuple[Option, ...] = ()
    run_options: tuple[Option, ...] | None = None
    folder_help: str = ""

    def run_parser(self, **settings: Any) -> ArgumentParser:
        """Return a parser for ``RUN`` and the ``run_options``. Its ``parse_known_args`` leaves the shared options."""
        parser = self.parser(**settings)
        if self.run_options is not None:
            parser.add_argument("run", metavar="RUN", help="Folder of a run, such as lightning_logs/version_0.")
            add_options(parser, self.run_options)
        return parser

    def help_parser(self) -> ArgumentParser:
        """Return a parser that serves only to print the command's help."""
        positional = "" if self.run_options is None else "RUN "
        if self.folder_help:
            positional = "FOLDER "
        parser = self.run_parser(usage=f"%(prog)s {positional}[OPTIONS]", epilog=_EPILOG)
        if self.folder_help:
            parser.add_argument("folder", metavar="FOLDER", help=self.folder_help)
        add_options(parser, self.options)
        add_options(parser.add_argument_group("options of every command that uses a model"), _SHARED_OPTIONS)
        return parser


def add_options(parser: Any, options: tuple[Option, ...]) -> None:
    """Add options to a parser of argparse, or to a group of one."""
    for option in options:
        if option.type is bool:
            parser.add_argument(option.flag, action="store_true", help=option.help)
        elif option.type == list[str]:
            parser.add_argument(
                option.flag, action="extend", nargs="+", default=[], metavar=option.metavar, help=option.help
            )
        else:
            convert = int if option.type in (int, int | None) else str
            parser.add_argument(
                option.flag, type=convert, default=option.default, metavar=option.metavar, help=option.help
            )


CHECKPOINT = Option(
    "--ckpt_path",
    "Checkpoint to load. fit resumes from it, and other commands use it in place of --model.adapter.",
    metavar="FILE",
)
_SHARED_OPTIONS = (
    Option(
        "--config",
        "Preset or YAML file of options. It may be repeated, and later options win. lightning-lora presets lists the "
        "presets.",
        metavar="NAME",
    ),
    Option("--model.OPTION", "An option of the model, such as --model.model_name_or_path.", metavar="VALUE"),
    Option("--data.OPTION", "An option of the data, such as --data.train.", metavar="VALUE"),
    Option("--trainer.OPTION", "An option of Lightning's Trainer, such as --trainer.max_epochs.", metavar="VALUE"),
    Option("--audit.OPTION", "Find the training rows that are wrong, with this option.", metavar="VALUE"),
    Option("--influence.OPTION", "Score each training row's influence, with this option.", metavar="VALUE"),
    Option("--gradients.OPTION", "Store each training row's gradient, with this option.", metavar="VALUE"),
    Option("--trajectories.OPTION", "Record each training row's loss over time, with this option.", metavar="VALUE"),
    Option("--active_learning.OPTION", "Train on selected rows in rounds, with this option.", metavar="VALUE"),
    Option("--federated.OPTION", "Train across clients in federated rounds, with this option.", metavar="VALUE"),
    Option("--privacy.OPTION", "Train with differential privacy for each row, with this option.", metavar="VALUE"),
    CHECKPOINT,
    Option("--seed_everything", "Random seed. By default it is 0.", metavar="SEED"),
    Option("--print_config", "Print every option with its value, and exit.", bool),
)
_EPILOG = (
    "To list the options of a group, give --GROUP.help, as in --trainer.help or --influence.help. For the model and "
    "the data, name the class, as in --model.help LoRACausalLM or --data.help PromptDataModule."
)

_VERBOSE = Option("--verbose", "Print the metrics as a table, which is the default.", bool, default=True)
COUNT_HELP = "Ignore the flags, and drop the N rows of highest harm, or of highest suspicion in a run without harm."
REPAIR_OPTIONS = (
    Option(
        "--review",
        "File of decisions that was saved from the audit's report. They win over the flags, and later files win over "
        "earlier ones.",
        list[str],
        metavar="FILE",
    ),
    Option("--deduplicate", "Also drop the rows that repeat others, or that leak into validation or test rows.", bool),
)

_COMMANDS = (
    ModelUsage("fit", "Train a model."),
    ModelUsage("validate", "Measure a model on the validation rows.", (_VERBOSE,)),
    ModelUsage("test", "Measure a model on the test rows.", (_VERBOSE,)),
    ModelUsage(
        "predict",
        "Write an answer or a class for every row of --data.predict, or else of --data.test.",
        (Option("--output", "New .jsonl or .csv file. By default it is predictions.jsonl in the run's folder."),),
    ),
    ModelUsage(
        "generate",
        "Answer a prompt, or continue a text.",
        (
            Option("--prompt", "Text to answer. By default each line of standard input is a prompt."),
            Option("--temperature", "Sampling temperature. The default, 0, takes the likeliest token.", float, 0.0),
            Option("--top_p", "Sample only from the likeliest tokens that add up to this probability.", float, 1.0),
        ),
    ),
    ModelUsage(
        "export",
        "Write an adapter for plain peft, or a merged model for plain transformers or Ollama, or upload it to the Hub.",
        (
            Option("--output", "New folder to write to. This is required, unless --push_to_hub is set."),
            Option(
                "--format",
                "huggingface, the default, or ollama for a merged model with a Modelfile.",
                str,
                "huggingface",
            ),
            Option("--push_to_hub", "Upload to this private repository on the Hugging Face Hub.", metavar="NAME"),
            Option("--public", "Make the repository of --push_to_hub public.", bool, False),
            Option("--merge", "Merge the adapter into its base, in the type of --trainer.precision.", bool, False),
            Option("--client", "Export this client's model from a federated checkpoint, and not the global one."),
            Option("--cluster", "Export this cluster's model from a federated checkpoint, counted from 0.", int | None),
        ),
    ),
    ModelUsage(
        "preview",
        "Show which rows are read and dropped, and which tokens are trained, without loading any weights.",
        (
            Option("--split", "Split to show: train, validation, test or predict. By default the first that is given."),
            Option("--examples", "Number of rows to show. By default it is 3.", int, 3),
            Option("--json", "Print one JSON object instead of text.", bool, False),
        ),
    ),
    ModelUsage(
        "tokenize",
        "Write the rows as indexed token files, without loading any weights.",
        (
            Option("--output", "New folder to write to. This is required.", is_required=True),
            Option("--shard_tokens", "Number of tokens after which a new shard file is started.", int | None),
        ),
    ),
    ModelUsage("audit", "Find the rows of --data.train that are wrong, without training. It needs no other option."),
    ModelUsage("influence", "Score every training row's influence on a model that is already trained."),
    ModelUsage(
        "ask",
        "Find the training rows of a run that most influenced a new prompt and answer.",
        run_options=(
            Option("--prompt", "The prompt to ask about, or the text for a classifier.", default=""),
            Option("--response", "Its response or label. By default the model's own answer is used.", default=""),
            Option("--correction", "The answer that the model should have given instead.", default=""),
            Option("--queries", "File of queries, in place of a single prompt.", metavar="FILE"),
            Option("--unwanted", "Treat the responses as unwanted behaviour, and not as right answers.", bool),
        ),
    ),
    Usage("repair", "Write a run's training data again, in its own format, with flagged rows corrected or dropped."),
    Usage("filter", "Write a run's training data again, in its own format, without the flagged rows."),
    ModelUsage(
        "retrain",
        "Check a repair by training on all rows, on the repaired rows, and with as many random changes.",
        run_options=(
            *REPAIR_OPTIONS,
            Option("--seeds", "Number of seeds, each of which takes three trainings. By default it is 3.", int, 3, "N"),
            Option("--count", COUNT_HELP, int | None, metavar="N"),
        ),
    ),
    ModelUsage(
        "deploy",
        "Write the folders of a coordinator and its sites, from the options of a simulated federated run.",
        (
            Option("--output", "New folder to write to. This is required.", is_required=True),
            Option(
                "--sites",
                "Names of the sites, such as [paris,oslo,rome]. With --federated.partition files they are by default "
                "those of the files.",
                list[str] | None,
            ),
            Option(
                "--address",
                "Host and port at which the sites reach the coordinator. The default, 127.0.0.1:9092, serves only "
                "this machine.",
                str,
                "127.0.0.1:9092",
            ),
            Option("--min_sites", "Fewest updates with which a round counts. By default, a majority.", int | None),
            Option("--round_timeout", "Seconds to wait for a round's updates. By default it is 3600.", float, 3600.0),
            Option(
                "--secure_aggregation", "Mask the updates, so that the coordinator sees only their sum.", bool, False
            ),
        ),
    ),
    ModelUsage(
        "coordinate",
        "Run the rounds of a federation, or go on from its last finished round.",
        folder_help="Give the folder coordinator/ that deploy wrote.",
    ),
    ModelUsage(
        "join",
        "Take part in a federation as a site, with the rows of --data.train.",
        folder_help="Give this site's folder, which deploy wrote into sites/.",
    ),
    Usage("presets", "List, show or copy the presets of --config."),
    Usage("cache", "Show or clear the cache of parsed and tokenised rows."),
)
USAGE: dict[str, Usage] = {usage.name: usage for usage in _COMMANDS}


def command_option_names() -> set[str]:
    """Return the keys of a config file that only some of the commands take, such as ``output``."""
    return {option.name for usage in _COMMANDS if isinstance(usage, ModelUsage) for option in usage.options}


def model_usage(name: str) -> ModelUsage:
    """Return the usage of a command that builds a model."""
    usage = USAGE[name]
    if not isinstance(usage, ModelUsage):
        raise TypeError(f"The command {name} builds no model.")
    return usage
