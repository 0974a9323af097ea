# Builds from the checkout or the unpacked sdist that holds this file:
#
#     rattler-build build --recipe packaging/conda --output-dir build/recipes
package:
  name: hvdcpp
  version: "0.2.0"

source:
  path: ../..
  filter:
    # An sdist has no .gitignore to keep build/ and .venv out.
    exclude: [.venv, build, dist]

build:
  number: 0
  skip: not linux
  script:
    # conda's oneTBB is no Python package, so `pip check` would report it as missing.
    - sed -i '/"tbb>=/d' pyproject.toml
    - CMAKE_BUILD_PARALLEL_LEVEL=$CPU_COUNT $PYTHON -m pip install --no-deps --no-build-isolation --verbose .
  python:
    entry_points:
      - hvdbench = hvdcpp._bench.cli:main
      - hvdrun = hvdcpp._launcher.cli:main

# MPI, NCCL, CUDA and the frameworks are loaded at run time, so one build serves all of them.
requirements:
  build:
    - ${{ compiler('cxx') }}
    - ${{ stdlib('c') }}
    - cmake >=3.22
    - ninja
  host:
    - python
    - pip
    - pybind11 >=3.0
    - setuptools >=77
    - tbb-devel >=2021.8
  run:
    - python
    - cloudpickle >=2
    - packaging >=20
    - pyyaml >=5.1

tests:
  - python:
      imports: [hvdcpp, hvdcpp._native]
      pip_check: true
  - requirements:
      run: [numpy]
    files:
      source: [tests/python/packages/fit.py]
    script:
      - hvdrun --check-build
      - python -c "import ctypes, hvdcpp; ctypes.CDLL(hvdcpp.__path__[0] + '/libhvdcpp_tbb.so')"
      - timeout 300 hvdrun -np 2 python tests/python/packages/fit.py
  - requirements:
      build: ["${{ compiler('cxx') }}", "${{ stdlib('c') }}", cmake, ninja]
    files:
      source: [examples/cpp/]
    script:
      - cmake -S examples/cpp -B example -G Ninja -Dhvdcpp_DIR="$(python -m hvdcpp --cmake-dir)"
      - cmake --build example --target allreduce
      - timeout 300 hvdrun -np 2 example/allreduce > output
      - grep 'rank 1 of 2. pi is 3.14159265' output

about:
  summary: An embeddable runtime for data-parallel training, with Horovod's API
  license: Apache-2.0
  license_file: LICENSE
