"""`hvdrun`: starts the ranks of a job, shows their output and ends them together.

Every rank is the child of its own small process, its agent. The agent sends the rank's output and exit status
to hvdrun, and clears up after the rank. On one host hvdrun starts the agents itself, and otherwise mpirun
does. Nothing else differs between the two.

Start reading at `cli`. Each package imports only those that are above it in this list.

    base/          errors, host lists, processes, the event loop and other tools
    agent/         the agent, and the messages that it exchanges with hvdrun
    command_line/  turns the flags and the config file into `Options`
    supervision/   runs one job: shows its output, ends it, and says which rank failed first
    starters/      builds a job from the options, and starts its agents, directly or through mpirun
    elastic/       runs job after job, and keeps their commits in between
    call/          `hvdcpp.run`, which runs hvdrun as a child process

The one exception is that rank 0's agent runs `elastic.uploader`. The table of settings is `hvdcpp._settings`,
and what ranks share with the launcher is in `hvdcpp._ipc` and `hvdcpp._helpers`.

hvdrun and its agents must start quickly. They import only the standard library, but for PyYAML when there is
a config file.
"""
