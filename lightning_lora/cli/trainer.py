"""The commands beyond Lightning's own. LightningCLI takes them, and their options, from the Trainer's methods.

Each takes ``ckpt_path`` and ``weights_only``, so that it accepts the ``config.yaml`` of a run.
"""

import json as json_format
import os
import sys

from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from lightning_lora.callbacks import FederatedRounds, InfluenceScoring
from lightning_lora.cli.arguments import read_checkpoint
from lightning_lora.cli.commands.retrain import run_retrain
from lightning_lora.cli.predictions import PredictionWriter
from lightning_lora.core.validation import require_between, require_choice
from lightning_lora.datamodules.indexed.files import SHARD_TOKENS
from lightning_lora.datamodules.preview import preview
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.datamodules.text import TextDataModule
from lightning_lora.errors import InputError
from lightning_lora.models.generation import Decoding
from lightning_lora.modules.language_model import LanguageModel
from lightning_lora.modules.transformers_module import TransformersModule
from lightning_lora.retraining import NewRun
from lightning_lora.runtime.callbacks import callbacks_of
from lightning_lora.runtime.console import print_safely


class CommandTrainer(Trainer):
    command = "lightning-lora"
    """For callbacks that tell the user how to go on."""
    new_run: NewRun
    """The command line sets this for ``retrain``."""

    def predict(  # type: ignore[override]
        self,
        model: LightningModule,
        datamodule: LightningDataModule | None = None,
        ckpt_path: str | None = None,
        weights_only: bool | None = None,
        output: str | None = None,
    ) -> None:
        """Write an answer or a class for every row of --data.predict, or else of --data.test.

        Args:
            model: The model.
            datamodule: The rows.
            ckpt_path: A checkpoint to use, instead of --model.adapter.
            weights_only: Passed to torch.load.
            output: A new .jsonl or .csv file. By default predictions.jsonl in the run's folder.
        """
        callbacks_of(self).append(PredictionWriter(output))
        super().predict(model, None, datamodule, False, ckpt_path, weights_only)

    def influence(
        self,
        model: LightningModule,
        datamodule: LightningDataModule | None = None,
        ckpt_path: str | None = None,
        weights_only: bool | None = None,
    ) -> None:
        """Score every training row's influence on an adapter or a model that is already trained.

        Args:
            model: The model.
            datamodule: The rows.
            ckpt_path: A checkpoint to score, instead of --model.adapter.
            weights_only: Passed to torch.load.
        """
        scoring = next(found for found in callbacks_of(self) if isinstance(found, InfluenceScoring))
        if isinstance(datamodule, RowDataModule) and scoring.options.store and not scoring.queries.is_validation:
            datamodule.skips_validation = True  # It could take far longer than the answer.
        self.validate(model, datamodule=datamodule, ckpt_path=ckpt_path, verbose=False, weights_only=weights_only)

    def retrain(
        self,
        model: LightningModule,
        run: str,
        datamodule: LightningDataModule | None = None,
        ckpt_path: str | None = None,
        weights_only: bool | None = None,
        count: int | None = None,
    ) -> None:
        """Train as a run did: on all rows, without its flagged rows, and without as many random ones.

        Args:
            model: The model, untrained.
            run: The folder of a run that scored influence.
            datamodule: The rows.
            ckpt_path: Refused: each training starts afresh.
            weights_only: Not used.
            count: Take this many rows of highest harm for the flagged ones.
        """
        if ckpt_path is not None:
            raise InputError("--ckpt_path is set, and retrain has to start afresh. Drop it.")
        run_retrain(self.new_run, datamodule, run, count, seed=int(os.environ.get("PL_GLOBAL_SEED", "0")))

    def preview(
        self,
        model: LightningModule,
        datamodule: LightningDataModule,
        ckpt_path: str | None = None,
        weights_only: bool | None = None,
        split: str | None = None,
        examples: int = 3,
        json: bool = False,
    ) -> None:
        """Show what is read, dropped and trained, without loading any weights.

        Args:
            model: Gives the tokenizer and the limits.
            datamodule: The rows.
            ckpt_path: A checkpoint whose template to use.
            weights_only: Not used.
            split: train, validation, test or predict. By default the first of those that is given.
            examples: How many rows to show.
            json: Print one JSON object instead.
        """
        if not isinstance(datamodule, TextDataModule):
            raise InputError(f"data is a {type(datamodule).__name__}, which has no text to preview.")
        require_between("--examples", examples, 0, sys.maxsize)
        split = split or next(iter(datamodule.splits), "train")
        require_choice("--split", split, ["train", "validation", "test", "predict"])
        found = preview(datamodule, split, examples)
        print_safely(json_format.dumps(found.as_json(), indent=2) if json else found.as_text(color=sys.stdout.isatty()))

    def tokenize(
        self,
        model: LightningModule,
        datamodule: LightningDataModule,
        output: str,
        ckpt_path: str | None = None,
        weights_only: bool | None = None,
        shard_tokens: int = SHARD_TOKENS,
    ) -> None:
        """Write the rows as indexed token files, without loading any weights.

        Args:
            model: Gives the tokenizer and the limits, if --data.tokenizer is not set.
            datamodule: The rows.
            output: A new folder.
            ckpt_path: Not used.
            weights_only: Not used.
            shard_tokens: A shard ends once it has so many.
        """
        if not hasattr(datamodule, "write_tokens"):
            raise InputError(f"data is a {type(datamodule).__name__}, which writes no token files. Drop --config.")
        datamodule.trainer = self
        datamodule.write_tokens(output, model, shard_tokens)
        print_safely(f"Wrote {output}")

    def generate(
        self,
        model: LightningModule,
        datamodule: LightningDataModule | None = None,
        ckpt_path: str | None = None,
        weights_only: bool | None = None,
        prompt: str | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
    ) -> None:
        """Answer a prompt, through the template that the model was trained with.

        Args:
            model: The model.
            datamodule: May name another template or tokenizer. No rows are read.
            ckpt_path: A checkpoint to use, instead of --model.adapter.
            weights_only: Not used: nothing but weights is loaded.
            prompt: The text to answer. By default each line of standard input is one.
            temperature: 0 takes the likeliest token, and more samples.
            top_p: When sampling, keep the likeliest tokens that add up to this probability.
        """
        if not isinstance(model, LanguageModel):
            raise InputError(f"A {type(model).__name__} generates no text. Use the predict command.")
        Decoding(model.max_new_tokens, temperature, top_p)
        self._load(model, ckpt_path)
        model.to(self.strategy.root_device)
        if prompt is None and sys.stdin.isatty():
            print("Type a prompt on each line. Ctrl-D ends.", file=sys.stderr)
        for text in (line.rstrip("\r\n") for line in sys.stdin if line.strip()) if prompt is None else [prompt]:
            print_safely(*model.generate([text], temperature=temperature, top_p=top_p))

    def export(
        self,
        model: LightningModule,
        output: str,
        datamodule: LightningDataModule | None = None,
        ckpt_path: str | None = None,
        weights_only: bool | None = None,
        merge: bool = False,
        client: str | None = None,
        cluster: int | None = None,
    ) -> None:
        """Write an adapter for plain peft, or a merged model for plain transformers.

        Args:
            model: The model.
            output: A new folder.
            datamodule: May name another tokenizer. No rows are read.
            ckpt_path: A checkpoint to export, instead of --model.adapter.
            weights_only: Not used: nothing but weights is loaded.
            merge: Fold the adapter into its base, in the type that --trainer.precision implies.
            client: Of a federated checkpoint: this client's model, and not the global one.
            cluster: The same for a cluster, counted from 0.
        """
        if not isinstance(model, TransformersModule):
            raise InputError(f"model is a {type(model).__name__}, which cannot be exported.")
        model.check_export(output, merge)
        if client is None and cluster is None:
            self._load(model, ckpt_path)
            model.export(output, merge=merge)
        elif ckpt_path is None:
            raise InputError("A client or a cluster comes from a checkpoint. Set --ckpt_path to federated/round.ckpt.")
        else:
            given = next((found for found in callbacks_of(self) if isinstance(found, FederatedRounds)), None)
            rounds = FederatedRounds.from_checkpoint(read_checkpoint(ckpt_path), callback=given)
            self._load(model, ckpt_path)
            rounds.export(model, output, client=client, cluster=cluster, merge=merge)
        print_safely(f"Wrote {output}")

    def _load(self, model: TransformersModule, ckpt_path: str | None) -> None:
        """What Lightning does before a loop."""
        checkpoint = None if ckpt_path is None else read_checkpoint(ckpt_path)
        if checkpoint is not None and "state_dict" not in checkpoint:
            raise InputError(f"--ckpt_path is {ckpt_path!r}, which is sharded. Give its run's adapter/ instead.")
        model.trainer = self
        model.configure_model()
        if checkpoint is not None:
            model.on_load_checkpoint(checkpoint)
            model.load_state_dict(checkpoint["state_dict"], strict=model.strict_loading)
