"""Tools that know nothing of jobs, for all other parts of the launcher.

errors     why a job cannot start, and how hvdrun prints its own lines
hosts      host lists: reading them, and choosing the slots that a job uses
processes  finding and ending all descendants of this process
loop       the event loop, and threads that leave signals to it
writer     writes hvdrun's output, so that a blocked reader cannot hold up the job's end
handshake  how the two ends of a TCP connection prove that they know a secret
server     accepts connections, and admits those that pass the handshake
"""
