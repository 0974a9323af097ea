"""Builds a job from the options, and starts one agent for each of its ranks.

    builder        makes the job's `JobSpec`, and chooses one of the two starters
    torchrun       the variables that --as-torchrun adds to it
    local_starter  starts the agents as children of hvdrun
    mpi_starter    starts them through mpirun: on other hosts, or when the backend is MPI

The MPI starter uses the rest:

    mpi_flavors    finds mpirun, and writes the command line for Open MPI, MPICH or Intel MPI
    environment    which variables reach the other hosts
    start_limits   how long the hosts may take
    preflight      checks every host over ssh before mpirun runs
    ssh            the ssh options that the preflight and mpirun share
    shield         keeps the signals that end a job away from mpirun and its helpers
    rendezvous     how an agent that mpirun started connects to hvdrun
    placement      checks that each agent is on the host that hvdrun chose for it

mpirun only ever runs `placement.main`, with fixed arguments. The user's command, directory and variables
reach each agent over its connection, so no shell sees them.
"""
