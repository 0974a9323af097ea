"""Jobs that mpirun starts: those on other hosts, and those whose backend is MPI.

mpirun only ever runs `joining`, with fixed arguments. The user's command, directory and variables
reach each agent over its link, so no shell sees them.
"""
