"""A small counting head on the frozen vision states of a model."""

from eval.readout.features import ImageFeatures, collect_features, extract_features
from eval.readout.fit import ReadoutExample, fit_readout
from eval.readout.model import Readout, load_readout

__all__ = [
    "ImageFeatures",
    "Readout",
    "ReadoutExample",
    "collect_features",
    "extract_features",
    "fit_readout",
    "load_readout",
]
