"""The pytest side, which loads only when a check is wanted."""

import sys

from pytest_gpuleak import _PlainImports

sys.meta_path.insert(0, _PlainImports())
