"""Run the influence job with `InfluenceScoring`, without its audit.

Unlike the other libraries' times, this one includes reading and tokenising the rows, self-influence, and writing the
report. `against_release.py` runs this script with earlier releases of the package, so it may use only what they have.
"""

from job import DAMPING, Job, measure
from lightning.pytorch import Trainer
from safetensors.torch import load_file
from torch import Tensor

from lightning_lora import LoRACausalLM
from lightning_lora.callbacks import InfluenceScoring
from lightning_lora.datamodules import PromptDataModule


def score(job: Job) -> Tensor:
    """Return the job's scores, of shape `(queries, training rows)`."""
    module = LoRACausalLM(adapter=str(job.folder / "adapter"))
    # Loading is not timed for any library, so the module gets the model and tokenizer that the job has already loaded.
    module.model = job.model
    module.config = job.model.config
    module.tokenizer = job.tokenizer
    # With `flag` set there is no audit, for which the other libraries have no counterpart.
    queries = str(job.folder / "test.jsonl")
    scoring = InfluenceScoring(job.estimator, normalize="none", queries=queries, damping=DAMPING, flag=1)
    trainer = Trainer(
        accelerator="cpu", callbacks=[scoring], default_root_dir=job.scratch, logger=False, enable_progress_bar=False
    )
    trainer.validate(module, PromptDataModule(str(job.folder / "train.jsonl")), verbose=False)
    return load_file(job.scratch / "version_0" / "influence" / "scores.safetensors")["scores"]


if __name__ == "__main__":
    measure(score)
