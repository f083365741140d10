"""Lets PYTHONPATH choose the package. The editable installation would otherwise come first."""

import sys

sys.meta_path[:] = [finder for finder in sys.meta_path if "treadle" not in finder.__module__]
