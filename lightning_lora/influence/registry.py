"""Influence estimators by name."""

from lightning_lora.core.validation import require_choice
from lightning_lora.gradients.collection import Gradients
from lightning_lora.influence.dot import DotProduct
from lightning_lora.influence.ekfac import EKFAC
from lightning_lora.influence.estimator import Estimator, EstimatorOptions
from lightning_lora.influence.fisher import DataInf, ExactFisher, LiSSA
from lightning_lora.influence.lexical import LexicalSimilarity
from lightning_lora.influence.repsim import RepresentationSimilarity
from lightning_lora.influence.tracin import AdamTracIn, TracIn

ESTIMATORS: dict[str, type[Estimator]] = {
    "ekfac": EKFAC,
    "dot": DotProduct,
    "datainf": DataInf,
    "exact": ExactFisher,
    "lissa": LiSSA,
    "tracin": TracIn,
    "tracin_adam": AdamTracIn,
    "repsim": RepresentationSimilarity,
    "lexical": LexicalSimilarity,
}


def make_estimator(name: str, options: EstimatorOptions | None = None) -> Estimator:
    """Return the estimator of this name, with these options or the default ones."""
    options = options or EstimatorOptions()
    require_choice(f"{options.prefix}estimator", name, list(ESTIMATORS))
    return ESTIMATORS[name](name, options)


def default_estimator(is_classifier: bool) -> str:
    """Return the name of the estimator that ``auto`` stands for.

    On Hugging Face classifiers, plain dot products find wrong labels and predict the effect of retraining better
    than EK-FAC does.
    """
    return "dot" if is_classifier else "ekfac"


def gradient_estimators() -> list[str]:
    """Return the names of the estimators that need nothing but the gradients at one set of weights."""
    return [name for name, cls in ESTIMATORS.items() if cls.features_name == Gradients.name]


def store_subfolders() -> list[str]:
    """Return the subfolders that a folder of stored gradients may have.

    Estimators that compare something other than plain gradients, such as hidden states, store it in a subfolder.
    """
    names = dict.fromkeys(cls.features_name for cls in ESTIMATORS.values())
    return [name for name in names if name is not None and name != Gradients.name]
