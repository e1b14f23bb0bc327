"""The name that a Hub repo shows. The code is in ``ultravbert/image_processing_ultravbert.py``."""

from ultravbert.image_processing_ultravbert import *  # noqa: F403
