"""Divide HH-RLHF's helpful test pairs into the three files that the recipe results/helpful reads.

python scripts/split_helpful.py FOLDER, where FOLDER holds the helpful-*.jsonl.gz files. No two parts share a prompt.
"""

import sys
from pathlib import Path

from align import data
from align.commands.output import write_rows
from align.data.export import standard_rows
from align.data.held_out import prompt_hash
from align.options.shared import DatasetOptions, OutputOptions

PARTS = {"held-out": (0.0, 0.25), "first": (0.25, 0.74), "second": (0.74, 1.0)}  # ranges of the prompt's hash
TO = Path("runs", "helpful-data")


def main(folder: str) -> None:
    if not (files := sorted(Path(folder).glob("helpful-*.jsonl.gz"))):
        raise SystemExit(f"{folder} has no helpful-*.jsonl.gz files.")
    source = DatasetOptions(data=files)
    examples = data.read(source.data, source, "preferences", data.SkippedRows(False)).examples
    TO.mkdir(parents=True, exist_ok=True)
    for name, (low, high) in PARTS.items():
        part = [example for example in examples if low <= prompt_hash(example) < high]
        write_rows(OutputOptions(to=TO / f"{name}.jsonl"), standard_rows(part))


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
