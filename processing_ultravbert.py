"""The name that a Hub repo shows. The code is in ``ultravbert/processing_ultravbert.py``."""

from ultravbert.processing_ultravbert import *  # noqa: F403
