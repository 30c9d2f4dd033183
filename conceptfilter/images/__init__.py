"""Listing, decoding and preprocessing of images. Needs no torch."""

__lazy_modules__ = ["conceptfilter.images.decoding", "conceptfilter.images.views"]

from conceptfilter.images.decoding import decode_image, wrap_image
from conceptfilter.images.directories import EXPORT_MARKER
from conceptfilter.images.labels import parse_label_columns
from conceptfilter.images.listing import ImageList, list_images
from conceptfilter.images.paths import locate_files
from conceptfilter.images.sources import ImageSource
from conceptfilter.images.views import THREAD_COUNT, View, create_unaugmented_views, is_mostly_wide, render_views
from conceptfilter.names import is_missing_label

__all__ = [
    "EXPORT_MARKER",
    "THREAD_COUNT",
    "ImageList",
    "ImageSource",
    "View",
    "create_unaugmented_views",
    "decode_image",
    "is_missing_label",
    "is_mostly_wide",
    "list_images",
    "locate_files",
    "parse_label_columns",
    "render_views",
    "wrap_image",
]
