"""Finding and describing what is on disk or on the hub: models, and the files of runs. No weights are loaded."""
