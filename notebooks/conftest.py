"""For running the notebooks under nbval."""

import os
import sys
import tempfile
from pathlib import Path

# Lesson 00 shows progress, and no one's own may get into the comparison.
_SCRATCH = tempfile.TemporaryDirectory()
os.environ["TCWORK_PROGRESS"] = str(Path(_SCRATCH.name, "progress.json"))

collect_ignore = [] if sys.platform == "linux" else ["05-wmma.ipynb"]  # it needs the CUDA compiler
