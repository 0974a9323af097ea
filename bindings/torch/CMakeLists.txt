include(${PROJECT_SOURCE_DIR}/cmake/hvdcppTorch.cmake)

add_library(hvdcpp_torch INTERFACE)
add_library(hvdcpp::torch ALIAS hvdcpp_torch)
target_include_directories(hvdcpp_torch INTERFACE include)
hvdcpp_link_libtorch(hvdcpp_torch)

# Only a parent can use the target; an installed package makes its own.
if(NOT PROJECT_IS_TOP_LEVEL)
  hvdcpp_find_libtorch(has_libtorch)
  if(TARGET hvdcpp::libtorch)
    set_target_properties(hvdcpp::libtorch PROPERTIES IMPORTED_GLOBAL TRUE)
  endif()
endif()
