"""Several runtimes in one process."""

from cpp.building import PROGRAMS, compile_by_hand, lines_with, may_build, run
from support.setups import mpi_alone


@may_build
def test_a_second_runtime_on_mpi_is_refused_and_the_first_goes_on(tmp_path):
    compile_by_hand(PROGRAMS / "two_runtimes.cpp", tmp_path / "program")
    for setup in (mpi_alone("openmpi", 2), mpi_alone("mpich", 2)):
        output = run(*setup.launcher, tmp_path / "program", environment=setup.environment)
        assert len(lines_with("refused: another runtime is using MPI on ranks 0-1", output)) == 2
        assert lines_with("side by side", output) == ["side by side: 2 2"] * 2
        assert lines_with("afterwards", output) == ["afterwards: 2"] * 2
