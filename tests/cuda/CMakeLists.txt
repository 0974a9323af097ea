# The CUDA path on a host emulation. None of this runs on a GPU.
add_subdirectory(emulator)
find_file(HVDCPP_REAL_NCCL libnccl.so.2 HINTS ${HVDCPP_NVIDIA_WHEELS}/nccl/lib REQUIRED)
find_package(Python3 REQUIRED COMPONENTS Interpreter)

add_library(emulated_cases OBJECT
  collectives_test.cpp
  communicator_test.cpp
  declarations_test.cpp
  failure_test.cpp
  fusion_test.cpp
  groups_test.cpp
  kernels_test.cpp
  memory_test.cpp
  reducer_test.cpp
  stall_test.cpp
  streams_test.cpp)
target_link_libraries(emulated_cases PUBLIC hvdcpp_core emulated_nccl GTest::gmock_main)
target_compile_definitions(emulated_cases PRIVATE HVDCPP_REAL_NCCL="${HVDCPP_REAL_NCCL}")
hvdcpp_compile_as_tests(emulated_cases)

hvdcpp_add_tests(emulated)
target_link_libraries(hvdcpp_emulated_tests PRIVATE emulated_cases)

# The same cases, with copies of some sources in which each wait can be switched off. The linker keeps the
# first definition of each function, which is the copy's.
set(guarded ${CMAKE_CURRENT_BINARY_DIR}/guarded)
execute_process(COMMAND ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/each_wait.py guard ${guarded}
  OUTPUT_VARIABLE sources COMMAND_ERROR_IS_FATAL ANY)
list(FILTER sources INCLUDE REGEX .)
list(TRANSFORM sources PREPEND ${guarded}/ OUTPUT_VARIABLE copies)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/ OUTPUT_VARIABLE originals)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${originals} each_wait.py)
add_executable(hvdcpp_guarded_tests ${copies})
target_include_directories(hvdcpp_guarded_tests BEFORE PRIVATE ${guarded} ${PROJECT_BINARY_DIR}/ops/generated)
target_link_libraries(hvdcpp_guarded_tests PRIVATE emulated_cases)
target_link_options(hvdcpp_guarded_tests PRIVATE LINKER:--allow-multiple-definition)
target_compile_options(hvdcpp_guarded_tests PRIVATE -Wno-dangling-else)
hvdcpp_compile_as_tests(hvdcpp_guarded_tests)

add_test(NAME EachWaitIsNeeded
  COMMAND ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/each_wait.py check $<TARGET_FILE:hvdcpp_guarded_tests>)
set_tests_properties(EachWaitIsNeeded PROPERTIES LABELS emulated TIMEOUT 180)
