# Programs that use hvdcpp as an application does, through the installed package. tests/python/cpp runs them.
cmake_minimum_required(VERSION 3.22)
project(hvdcpp_api_tests LANGUAGES CXX)

find_package(hvdcpp REQUIRED COMPONENTS torch)
find_package(GTest CONFIG REQUIRED)

# Warnings in the public headers would be every user's.
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
add_compile_options(-Wall -Wextra -Wpedantic -Werror)
include_directories(SYSTEM $<TARGET_PROPERTY:hvdcpp::libtorch,INTERFACE_INCLUDE_DIRECTORIES>)

add_executable(plain_tests collectives_test.cpp lifecycle_test.cpp messages_test.cpp)
target_link_libraries(plain_tests PRIVATE hvdcpp::hvdcpp GTest::gmock_main)
target_compile_definitions(plain_tests PRIVATE PACKAGE_VERSION="${hvdcpp_VERSION}")

add_executable(torch_tests
  torch_checks_test.cpp
  torch_collectives_test.cpp
  torch_digest_test.cpp
  torch_int8_test.cpp
  torch_state_test.cpp
  torch_streams_test.cpp
  torch_training_test.cpp
  torch_unwrapped_test.cpp)
target_link_libraries(torch_tests PRIVATE hvdcpp::torch GTest::gmock_main)

# Most of the time goes into headers.
set_target_properties(plain_tests torch_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

# With the string ABI that old builds of LibTorch force on an application.
add_executable(beside_python beside_python.cpp)
target_link_libraries(beside_python PRIVATE hvdcpp::hvdcpp)
target_compile_definitions(beside_python PRIVATE _GLIBCXX_USE_CXX11_ABI=0)
target_compile_options(beside_python PRIVATE -Wshadow -Wconversion -Wsign-conversion -Wold-style-cast)
