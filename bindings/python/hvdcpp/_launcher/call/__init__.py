"""What is behind `hvdcpp.run`.

The caller starts hvdrun as a child process (`caller`, `supervised`), which leaves its own signals, threads
and children alone. Each rank (`worker`) fetches the function over a connection of its own and sends the
result back (`exchange`), so the hosts need no shared disk.
"""
