"""`hvdrun`: starts the ranks of a job, shows their output and ends them together.

Every rank is the child of its own small agent process (`agent`), which passes output and news to
hvdrun (`job`) and clears up after the rank. On one host hvdrun starts the agents itself (`local`);
otherwise mpirun does (`cluster`). Nothing else differs between the two.

Only the standard library is used here, so that hvdrun and its agents start quickly.
"""
