function(hvdcpp_compile_as_tests target)
  # Optimising the tests themselves costs far more time than it saves.
  target_compile_options(${target} PRIVATE -O0)
endfunction()

if(CMAKE_CROSSCOMPILING)
  add_subdirectory(aarch64)
  return()
endif()

find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

if(NOT TARGET hvdcpp_tbb)
  message(FATAL_ERROR "The tests need oneTBB: install libtbb-dev.")
endif()

# Makes the executable hvdcpp_<label>_tests, whose cases carry the ctest label <label>.
function(hvdcpp_add_tests label)
  set(target hvdcpp_${label}_tests)
  add_executable(${target} ${ARGN})
  target_link_libraries(${target} PRIVATE hvdcpp_core GTest::gmock_main)
  add_dependencies(${target} hvdcpp_tbb)
  hvdcpp_compile_as_tests(${target})
  gtest_discover_tests(${target} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
    PROPERTIES LABELS ${label} TIMEOUT 300)
endfunction()

hvdcpp_add_tests(pure
  core/negotiation/codec_test.cpp
  core/negotiation/combining_node_test.cpp
  core/engine/pending_operations_test.cpp
  core/negotiation/messages_test.cpp
  core/negotiation/negotiator_test.cpp
  core/negotiation/planning_test.cpp
  core/pmi/service_test.cpp
  core/settings_test.cpp
  core/negotiation/tree_test.cpp
  core/transport/mpi_tuning_test.cpp
  core/monitor/trace_test.cpp
  core/negotiation/validation_test.cpp
  core/monitor/unwrapped_check_test.cpp
  core/monitor/watchdog_test.cpp
  fuzz/negotiation_fuzz_test.cpp
  fuzz/pmi_fuzz_test.cpp
  ops/cpu/cores_test.cpp
  ops/cpu/int8_test.cpp
  ops/cpu/kernels_test.cpp
  ops/cpu/zero_blocks_test.cpp
  ops/footprint_test.cpp
  ops/mpi/library_collectives_test.cpp
  ops/mpi/many_hosts_test.cpp
  ops/mpi/transfers_test.cpp
  ops/rank_set_test.cpp
  ops/tensor_test.cpp)

hvdcpp_add_tests(threaded
  ops/cpu/adasum_test.cpp
  ops/cpu/same_bits_test.cpp
  core/engine/coordinator_test.cpp
  core/engine/fast_path_test.cpp
  core/groups_test.cpp
  core/pmi/server_test.cpp
  core/training/reducer_test.cpp
  core/runtime_test.cpp
  core/transport/combining_transport_test.cpp
  core/transport/host_transport_test.cpp
  ops/base/buffer_test.cpp
  ops/base/waiter_test.cpp
  ops/shm/exchanger_test.cpp
  ops/shm/message_ring_test.cpp
  ops/shm/rendezvous_test.cpp
  ops/shm/shm_backend_test.cpp
  ops/shm/tree_collectives_test.cpp
  support/shared_mapping.cpp)
target_link_options(hvdcpp_threaded_tests PRIVATE LINKER:--wrap=mmap,--wrap=munmap)
if(HVDCPP_SANITIZE MATCHES thread)
  target_sources(hvdcpp_threaded_tests PRIVATE support/visible_workers.cpp)
  target_link_options(hvdcpp_threaded_tests PRIVATE LINKER:--wrap=dlsym)
endif()

# These need NVIDIA's headers, which come with a CUDA build of torch.
if(HVDCPP_NVIDIA_WHEELS)
  add_subdirectory(cuda)
endif()

find_package(benchmark CONFIG QUIET)
if(benchmark_FOUND)
  add_executable(hvdcpp_benchmarks EXCLUDE_FROM_ALL benchmarks.cpp)
  target_link_libraries(hvdcpp_benchmarks PRIVATE hvdcpp_core benchmark::benchmark_main)
  add_dependencies(hvdcpp_benchmarks hvdcpp_tbb)
endif()
