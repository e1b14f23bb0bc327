"""The name that a Hub repo shows. The code is in ``ultravbert/configuration_ultravbert.py``."""

from ultravbert.configuration_ultravbert import *  # noqa: F403
