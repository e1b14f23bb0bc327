"""The name that a Hub repo shows. The code is in ``ultravbert/modeling_ultravbert.py``."""

from ultravbert.modeling_ultravbert import *  # noqa: F403
