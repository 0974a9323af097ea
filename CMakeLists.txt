cmake_minimum_required(VERSION 3.22)

file(STRINGS bindings/python/hvdcpp/__init__.py version_line REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(hvdcpp LANGUAGES CXX)
# Given to project(), it would become the version of a parent that has none.
set(PROJECT_VERSION ${version})

option(HVDCPP_PYTHON "Build the Python module" OFF)
option(HVDCPP_INSTALL "Install the C++ library, its headers and its CMake package" ${PROJECT_IS_TOP_LEVEL})
option(HVDCPP_TESTS "Build the C++ tests, with warnings as errors" OFF)
option(HVDCPP_UNITY "Compile each target as one file; turn it off for quick rebuilds and for editors" ON)
set(HVDCPP_SANITIZE "" CACHE STRING "What to pass to -fsanitize=")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
# Most of a file's time goes into headers, so this more than halves an install, and clang-tidy's run too. In return,
# the files of one target and namespace need distinct names for their private helpers.
set(CMAKE_UNITY_BUILD ${HVDCPP_UNITY})
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
# The oneTBB plug-in is looked for beside whichever binary holds the runtime.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
# A parent with no build type should not get unoptimised kernels.
add_compile_options($<$<CONFIG:>:-O2>)
if(HVDCPP_TESTS)
  add_compile_options(-Werror)
endif()
if(HVDCPP_SANITIZE)
  add_compile_options(-fsanitize=${HVDCPP_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  # The runtime declares the functions of CUDA and NCCL with types of its own, which Clang takes for wrong ones.
  add_compile_options($<$<CXX_COMPILER_ID:Clang>:-fno-sanitize=function>)
  add_link_options(-fsanitize=${HVDCPP_SANITIZE})
endif()

find_package(Threads REQUIRED)
include(cmake/SelfContained.cmake)

add_subdirectory(ops)
add_subdirectory(core)
add_subdirectory(core/api)
if(NOT PROJECT_IS_TOP_LEVEL)
  add_subdirectory(bindings/torch)
endif()
if(HVDCPP_PYTHON)
  add_subdirectory(bindings/python)
endif()
if(HVDCPP_INSTALL)
  include(cmake/Install.cmake)
endif()
if(HVDCPP_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
