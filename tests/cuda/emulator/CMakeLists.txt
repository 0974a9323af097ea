# The host emulation of libcuda.so.1 and libnccl.so.2. It builds on its own too, for the Python tests.
cmake_minimum_required(VERSION 3.22)
project(hvdcpp_emulator LANGUAGES CXX)

set(HVDCPP_NVIDIA_WHEELS "" CACHE PATH "The folder site-packages/nvidia, where a CUDA build of torch is installed")
set(hints ${HVDCPP_NVIDIA_WHEELS}/cu13/include ${HVDCPP_NVIDIA_WHEELS}/nccl/include /usr/local/cuda/include)
add_library(nvidia_headers INTERFACE)
foreach(header cuda.h nccl.h nvtx3/nvToolsExt.h crt/host_config.h)
  string(MAKE_C_IDENTIFIER HVDCPP_FOLDER_OF_${header} folder)
  find_path(${folder} ${header} HINTS ${hints} REQUIRED)
  target_include_directories(nvidia_headers SYSTEM INTERFACE ${${folder}})
endforeach()
# nccl.h declares nothing with these three headers, and they take longer to parse than all the rest.
target_compile_definitions(nvidia_headers INTERFACE __CUDA_FP16_H__ __CUDA_BF16_H__ __CUDA_FP8_H__)

find_package(Threads REQUIRED)
add_library(emulated_cuda SHARED device.cpp driver.cpp kernels.cpp profiler.cpp)
add_library(nccl_objects OBJECT mesh.cpp nccl.cpp)
add_library(emulated_nccl SHARED $<TARGET_OBJECTS:nccl_objects>)
target_include_directories(emulated_cuda PUBLIC ../../..)
target_link_libraries(emulated_cuda PUBLIC nvidia_headers Threads::Threads)
target_link_libraries(nccl_objects PUBLIC emulated_cuda)
target_link_libraries(emulated_nccl PUBLIC emulated_cuda)
set_source_files_properties(kernels.cpp PROPERTIES COMPILE_OPTIONS "-O1;-Wno-unknown-pragmas")
set_target_properties(emulated_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
set_target_properties(emulated_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2)
# In a folder of their own, no other program finds them. torch may have loaded the real NCCL beside this one.
set_target_properties(emulated_cuda emulated_nccl nccl_objects PROPERTIES POSITION_INDEPENDENT_CODE ON
  CXX_STANDARD 20 CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_options(emulated_nccl PRIVATE LINKER:-Bsymbolic-functions)

# The rest gives CUDA tensors to an unchanged torch. Only the Python tests and LibTorch programs need it.
add_library(emulated_runtime SHARED EXCLUDE_FROM_ALL runtime.cpp threads.cpp)
target_link_libraries(emulated_runtime PRIVATE emulated_cuda ${CMAKE_DL_LIBS})
target_compile_definitions(emulated_runtime PRIVATE TORCH_OPERATORS="${PROJECT_BINARY_DIR}/libtorch_operators.so")
set_target_properties(emulated_runtime PROPERTIES CXX_STANDARD 20 CXX_VISIBILITY_PRESET default)
if(PROJECT_IS_TOP_LEVEL)
  # torch calls this copy of NCCL. It has another name, since torch needs the real one for all that it lacks.
  add_library(nccl_for_torch SHARED nccl_for_torch.cpp)
  target_compile_features(nccl_for_torch PRIVATE cxx_std_20)
  target_link_libraries(nccl_for_torch PRIVATE nccl_objects emulated_runtime)
  target_link_options(nccl_for_torch PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/nccl_for_torch.map)

  cmake_path(SET torch NORMALIZE ${HVDCPP_NVIDIA_WHEELS}/../torch)
  add_library(torch_operators MODULE torch_operators.cpp)
  add_dependencies(torch_operators emulated_runtime)
  target_compile_features(torch_operators PRIVATE cxx_std_20)
  target_compile_options(torch_operators PRIVATE -O0)
  target_include_directories(torch_operators SYSTEM PRIVATE ${torch}/include)
  target_link_directories(torch_operators PRIVATE ${torch}/lib)
  target_link_libraries(torch_operators PRIVATE emulated_cuda c10 c10_cuda torch_cpu)
endif()
