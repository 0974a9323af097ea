"""What is behind `hvdcpp.run`.

    caller    starts hvdrun as a child process, and turns its end into results or an exception
    worker    the program of each rank, which calls the function
    exchange  carries the function to the ranks and their results back, so that hosts need no shared disk

hvdrun is a child process so that it leaves the caller's signals, threads and children alone.
"""
