"""Model training, shared by the estimators, the Lightning module and cross-validation.

``Training`` resolves a ``Recipe`` into a ``TrainingPlan``, fits a ``Preprocessor``, steps a
``TrainingStrategy`` and calibrates the result on held-out scores.
"""

from elmtorch.training.config import Recipe
from elmtorch.training.head import fit_head
from elmtorch.training.streaming import check_streamable, fit_stream
from elmtorch.training.trainer import Training, fit

__all__ = ["Recipe", "Training", "check_streamable", "fit", "fit_head", "fit_stream"]
