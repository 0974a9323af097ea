find_package(Python 3.9 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
  OUTPUT_VARIABLE pybind11_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_native NO_EXTRAS
  native/application.cpp native/buffers.cpp native/capsules.cpp native/direct_access.cpp native/group.cpp
  native/module.cpp native/pending.cpp native/reducer.cpp native/session.cpp native/submit.cpp
  native/torch_allocator.cpp)
target_sources(_native PRIVATE
  native/graph/calls.cpp
  native/graph/comparison.cpp
  native/graph/tensorflow_kernels.cpp
  native/graph/tensorflow_ops.cpp
  native/graph/tensorflow_step.cpp
  native/graph/xla_call.cpp
  native/graph/xla_handlers.cpp)
target_link_libraries(_native PRIVATE hvdcpp_core)
target_compile_options(_native PRIVATE $<$<CONFIG:Release>:-O2>)
hvdcpp_make_self_contained(_native native/exports.map)

install(TARGETS _native LIBRARY DESTINATION hvdcpp COMPONENT python)
if(TARGET hvdcpp_tbb)
  # The tbb wheel installs into the prefix's lib, which is not on the loader's path.
  set_target_properties(hvdcpp_tbb PROPERTIES INSTALL_RPATH "$ORIGIN/../../..")
  install(TARGETS hvdcpp_tbb LIBRARY DESTINATION hvdcpp COMPONENT python)
endif()
