# The tests that `make test-aarch64` runs under qemu-user. They check arithmetic, conversions and byte formats. They
# cannot check memory ordering, since the emulator has that of the processor that it runs on.

# GoogleTest's own CMake project would want a C compiler too, and parse its headers twice.
set(HVDCPP_GOOGLETEST_SOURCES /usr/src/googletest CACHE PATH "GoogleTest's sources, from Debian's googletest")
set(gtest ${HVDCPP_GOOGLETEST_SOURCES}/googletest)
set(gmock ${HVDCPP_GOOGLETEST_SOURCES}/googlemock)
add_library(hvdcpp_googletest STATIC ${gtest}/src/gtest-all.cc ${gmock}/src/gmock-all.cc ${gmock}/src/gmock_main.cc)
target_include_directories(hvdcpp_googletest SYSTEM PUBLIC ${gtest}/include ${gmock}/include PRIVATE ${gtest} ${gmock})
hvdcpp_compile_as_tests(hvdcpp_googletest)

add_executable(hvdcpp_aarch64_tests
  ../core/negotiation/codec_test.cpp
  ../core/negotiation/combining_node_test.cpp
  ../core/negotiation/messages_test.cpp
  ../core/negotiation/negotiator_test.cpp
  ../core/negotiation/planning_test.cpp
  ../core/negotiation/tree_test.cpp
  ../core/negotiation/validation_test.cpp
  ../ops/cpu/int8_test.cpp
  ../ops/cpu/kernels_test.cpp
  ../ops/cpu/same_bits_test.cpp
  ../ops/cpu/zero_blocks_test.cpp)
target_link_libraries(hvdcpp_aarch64_tests PRIVATE hvdcpp_core hvdcpp_googletest)
hvdcpp_compile_as_tests(hvdcpp_aarch64_tests)
# One process runs all, so that the emulator translates the code once. It leaves out the simulations of thousands of
# ranks and of random schedules, which take minutes there.
set(simulations *TreeAtScale*:Tree.RanksAgreeOnOneOrder*:CombiningNode.EachRequestIsDecidedOnce*:Negotiator.RandomOrders*)
add_test(NAME aarch64 COMMAND hvdcpp_aarch64_tests --gtest_brief=1 --gtest_filter=-${simulations})
set_tests_properties(aarch64 PROPERTIES TIMEOUT 900)

# Vectors and fused multiply-adds appear only in optimised code, so these are built as in a release.
set(kernels adasum.cpp int8.cpp kernels.cpp zero_blocks.cpp)
list(TRANSFORM kernels PREPEND ${PROJECT_SOURCE_DIR}/ops/cpu/)
set_source_files_properties(${kernels} TARGET_DIRECTORY hvdcpp_ops PROPERTIES COMPILE_OPTIONS -O3)

# The Python module is only compiled, so the headers of this machine's Python will do. Debian's look for their
# pyconfig.h in a folder that is named after the target.
if(TARGET _native)
  file(CREATE_LINK /usr/include/x86_64-linux-gnu ${CMAKE_CURRENT_BINARY_DIR}/aarch64-linux-gnu SYMBOLIC)
  target_include_directories(_native SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
endif()
