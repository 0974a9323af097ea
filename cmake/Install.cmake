# Installs the C++ package: into the Python package if that is built, else into the prefix's usual folders.
include(CMakePackageConfigHelpers)

if(HVDCPP_PYTHON)
  set(library_folder hvdcpp)
  set(header_folder hvdcpp/include)
  set(package_folder hvdcpp/cmake)
  # A wheel cannot hold a link.
  set(name_link NAMELINK_SKIP)
else()
  include(GNUInstallDirs)
  set(library_folder ${CMAKE_INSTALL_LIBDIR})
  set(header_folder ${CMAKE_INSTALL_INCLUDEDIR})
  set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/hvdcpp)
  set(name_link "")
  if(TARGET hvdcpp_tbb)
    set_target_properties(hvdcpp_tbb PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
    install(TARGETS hvdcpp_tbb LIBRARY DESTINATION ${library_folder})
  endif()
endif()

install(TARGETS hvdcpp EXPORT hvdcpp
  LIBRARY DESTINATION ${library_folder} ${name_link}
  INCLUDES DESTINATION ${header_folder})
install(DIRECTORY core/api/include/ bindings/torch/include/ DESTINATION ${header_folder})
install(EXPORT hvdcpp NAMESPACE hvdcpp:: FILE hvdcppTargets.cmake DESTINATION ${package_folder})
write_basic_package_version_file(hvdcppConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/hvdcppConfig.cmake cmake/hvdcppTorch.cmake ${PROJECT_BINARY_DIR}/hvdcppConfigVersion.cmake
  DESTINATION ${package_folder})
