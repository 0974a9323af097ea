# For a parent project. An installed package makes a target of its own.
include(${PROJECT_SOURCE_DIR}/cmake/hvdcppTorch.cmake)

add_library(hvdcpp_torch INTERFACE)
add_library(hvdcpp::torch ALIAS hvdcpp_torch)
target_include_directories(hvdcpp_torch INTERFACE include)
if(TARGET torch)
  hvdcpp_link_libtorch(hvdcpp_torch)
else()
  cmake_language(DEFER DIRECTORY ${CMAKE_SOURCE_DIR} CALL hvdcpp_link_libtorch hvdcpp_torch)
endif()
