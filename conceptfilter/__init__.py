"""Cut a large concept dictionary down to what describes a set of images."""

# Lazy, so that commands start without scikit-learn or torch.
__lazy_modules__ = [
    "conceptfilter.embeddings",
    "conceptfilter.explanations",
    "conceptfilter.images",
    "conceptfilter.io",
    "conceptfilter.plots",
    "conceptfilter.selector",
    "conceptfilter.similarities",
    "conceptfilter.spectral.cosines",
]

from conceptfilter import defaults
from conceptfilter.embeddings import Embeddings
from conceptfilter.errors import InputError
from conceptfilter.explanations import ConceptExplainer
from conceptfilter.images import ImageList, list_images
from conceptfilter.io import load_dictionary, load_selection, save_selection
from conceptfilter.plots import SpectrumDisplay, TopConceptsDisplay, TopImagesDisplay
from conceptfilter.selector import SpectralConceptSelector
from conceptfilter.similarities import Similarities
from conceptfilter.spectral.cosines import CosineSimilarities

__all__ = [
    "ConceptExplainer",
    "CosineSimilarities",
    "Embeddings",
    "ImageList",
    "InputError",
    "Similarities",
    "SpectralConceptSelector",
    "SpectrumDisplay",
    "TopConceptsDisplay",
    "TopImagesDisplay",
    "defaults",
    "list_images",
    "load_dictionary",
    "load_selection",
    "save_selection",
]
