# For Spack 1.0 or later. In a checkout or an unpacked sdist:
#
#     spack repo add packaging/spack/spack_repo/hvdcpp
#     spack dev-build py-hvdcpp@=0.2.0
#     spack test run py-hvdcpp

import os

from spack_repo.builtin.build_systems.python import PythonPackage

from spack.package import *


class PyHvdcpp(PythonPackage):
    """An embeddable runtime for data-parallel training, with Horovod's API."""

    # Nothing can be downloaded, so `spack install --no-checksum` takes the sdist from this folder.
    url = f"file://{os.getcwd()}/hvdcpp-0.2.0.tar.gz"
    manual_download = True

    license("Apache-2.0")

    version("0.2.0")

    # MPI and the frameworks are loaded at run time, so these two change only what comes along.
    variant("mpi", default=True, description="Bring an MPI library, for jobs on several hosts")
    variant("torch", default=False, description="Bring PyTorch, for hvdcpp.torch")
    variant("tbb", default=True, description="Spread large reductions over cores with oneTBB")

    requires("platform=linux", msg="hvdcpp runs on Linux only")
    conflicts("%gcc@:11", msg="hvdcpp is written in C++20, and tested from GCC 12 on")

    depends_on("cxx", type="build")
    depends_on("cmake@3.22:", type="build")
    depends_on("ninja", type="build")
    depends_on("py-pybind11@3.0:", type="build")
    depends_on("py-setuptools@77:", type="build")

    depends_on("python@3.9:", type=("build", "link", "run"))
    depends_on("py-cloudpickle@2:", type=("build", "run"))
    depends_on("py-packaging@20:", type=("build", "run"))
    depends_on("py-pyyaml@5.1:", type=("build", "run"))
    depends_on("py-numpy", type="run")

    depends_on("mpi", when="+mpi", type="run")
    depends_on("py-torch@2.4:", when="+torch", type="run")
    depends_on("intel-tbb@2021.8:", when="+tbb")

    # By default Spack would import every adapter, and each needs its framework.
    import_modules = ("hvdcpp", "hvdcpp._native", "hvdcpp.numpy")

    training_script = "tests/python/packages/fit.py"

    def setup_build_environment(self, env: EnvironmentModifications) -> None:
        env.set("CMAKE_BUILD_PARALLEL_LEVEL", str(make_jobs))
        if self.spec.satisfies("~tbb"):
            # CMake would otherwise take the system's oneTBB, if there is one.
            env.set("CMAKE_ARGS", "-DHVDCPP_TBB_LIBRARY=OFF")

    @run_after("install")
    def keep_test_script(self) -> None:
        cache_extra_test_sources(self, [self.training_script])

    def test_training(self) -> None:
        """train a small model on two ranks"""
        script = join_path(self.test_suite.current_test_cache_dir, self.training_script)
        timeout = which("timeout", required=True)
        timeout("300", self.prefix.bin.hvdrun, "-np", "2", python.path, script)
