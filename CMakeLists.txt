cmake_minimum_required(VERSION 3.22)

file(STRINGS bindings/python/hvdcpp/__init__.py version_line REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(hvdcpp VERSION ${version} LANGUAGES CXX)

option(HVDCPP_PYTHON "Build the Python module" OFF)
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
if(HVDCPP_TESTS)
  add_compile_options(-Werror)
endif()
if(HVDCPP_SANITIZE)
  add_compile_options(-fsanitize=${HVDCPP_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${HVDCPP_SANITIZE})
endif()

find_package(Threads REQUIRED)

add_subdirectory(ops)
add_subdirectory(core)
if(HVDCPP_PYTHON)
  add_subdirectory(bindings/python)
endif()
if(HVDCPP_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
