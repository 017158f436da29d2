"""What touches the machine: hardware, processes, seeds, files, the terminal and users' own code."""
