"""The one training loop, and the run folder that it keeps."""

from align.runs.folder import RunFolder
from align.runs.loop import Learner, run

__all__ = ["Learner", "RunFolder", "run"]
