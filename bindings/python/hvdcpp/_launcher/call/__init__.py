"""What is behind `hvdcpp.run` and `hvdcpp.spark`, and what `hvdcpp.ray` shares with them.

    caller           starts hvdrun as a child process, and turns its end into results or an exception
    worker           the program of each rank, which calls the function
    exchange         carries the function to the ranks and their results back, so hosts need no shared disk
    invitation       the address and the secret with which other hosts connect to the caller
    meeting          the variables by which ranks meet when no mpirun starts them
    task             runs in a scheduler's task: offers its slot to hvdrun, and starts agents there
    task_supervisor  hvdrun for the slots that tasks offer

hvdrun is a child process so that it leaves the caller's signals, threads and children alone.
"""
