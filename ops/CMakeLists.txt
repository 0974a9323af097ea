add_library(hvdcpp_ops STATIC
  backend.cpp
  base/buffer.cpp
  base/close_on_fork.cpp
  base/doorbell.cpp
  base/file.cpp
  base/held_name.cpp
  base/hmac.cpp
  base/limits.cpp
  base/processes.cpp
  base/text.cpp
  base/waiter.cpp
  ccl/ccl_backend.cpp
  ccl/loader.cpp
  cpu/adasum.cpp
  cpu/checksum.cpp
  cpu/copy.cpp
  cpu/cores.cpp
  cpu/int8.cpp
  cpu/kernels.cpp
  cpu/memory.cpp
  cpu/solo_backend.cpp
  cpu/tree_reduction.cpp
  cpu/workers.cpp
  cpu/zero_blocks.cpp
  cuda/allocation.cpp
  cuda/fallback_backends.cpp
  cuda/call_watch.cpp
  cuda/convert.cpp
  cuda/driver.cpp
  cuda/gpu.cpp
  cuda/gpu_memory.cpp
  cuda/nvtx.cpp
  cuda/packing_backend.cpp
  footprint.cpp
  mpi/binomial_tree.cpp
  mpi/bruck.cpp
  mpi/call_guard.cpp
  mpi/communicator.cpp
  mpi/int8_allreduce.cpp
  mpi/library.cpp
  mpi/library_collectives.cpp
  mpi/loader.cpp
  mpi/mailbox.cpp
  mpi/mpi_backend.cpp
  mpi/process.cpp
  mpi/two_level_backend.cpp
  mpi/widening.cpp
  nccl/communicator.cpp
  nccl/nccl_backend.cpp
  nccl/vote.cpp
  rank_set.cpp
  residual.cpp
  shm/lifeline.cpp
  shm/local_peers.cpp
  shm/mailbox.cpp
  shm/message_ring.cpp
  shm/rendezvous.cpp
  shm/segment.cpp
  shm/shm_backend.cpp
  shm/tree_collectives.cpp
  tensor.cpp)
target_include_directories(hvdcpp_ops PUBLIC ${PROJECT_SOURCE_DIR})
target_compile_definitions(hvdcpp_ops PUBLIC HVDCPP_VERSION="${PROJECT_VERSION}")
target_link_libraries(hvdcpp_ops PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
# A fused multiply-add would make the bits depend on the processor. Compilers use it by default on aarch64, and on x86
# with -march=native.
target_compile_options(hvdcpp_ops PRIVATE -ffp-contract=off)
# These take the longest, so they compile beside the rest.
set_source_files_properties(cpu/int8.cpp cpu/kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# The GPU kernels ship as PTX, which the driver compiles, so a build needs no CUDA.
file(READ cuda/kernels.ptx ptx)
file(CONFIGURE OUTPUT generated/kernels_ptx.inc CONTENT "R\"ptx(@ptx@)ptx\"\n" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS cuda/kernels.ptx)
target_include_directories(hvdcpp_ops PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)

# oneTBB is optional. Its wheels bring no CMake package that works from a build environment, so look for the files.
find_path(HVDCPP_TBB_INCLUDE oneapi/tbb/task_arena.h)
find_library(HVDCPP_TBB_LIBRARY NAMES libtbb.so.12 NAMES_PER_DIR)
if(HVDCPP_TBB_INCLUDE AND HVDCPP_TBB_LIBRARY)
  add_library(hvdcpp_tbb MODULE tbb/plugin.cpp)
  target_include_directories(hvdcpp_tbb PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(hvdcpp_tbb SYSTEM PRIVATE ${HVDCPP_TBB_INCLUDE})
  target_link_libraries(hvdcpp_tbb PRIVATE ${HVDCPP_TBB_LIBRARY})
else()
  message(STATUS "oneTBB not found: reductions will use one core a rank")
endif()
