cmake_minimum_required(VERSION 3.22)
project(hvdcpp_examples LANGUAGES CXX)

find_package(hvdcpp REQUIRED OPTIONAL_COMPONENTS torch)

add_executable(allreduce allreduce.cpp)
target_link_libraries(allreduce PRIVATE hvdcpp::hvdcpp)

if(hvdcpp_torch_FOUND)
  add_executable(digits digits.cpp)
  target_link_libraries(digits PRIVATE hvdcpp::torch)
  target_compile_definitions(digits PRIVATE DIGITS_CSV="${CMAKE_CURRENT_SOURCE_DIR}/digits.csv")
else()
  message(WARNING "No LibTorch, so no digits. Add its folder to CMAKE_PREFIX_PATH, or pip install torch.")
endif()
