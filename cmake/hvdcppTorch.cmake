# Finds a LibTorch for an application that has not called find_package(Torch). That call needs the whole CUDA
# toolkit for a CUDA build of torch, and neither the adapter nor most applications do.
cmake_policy(PUSH)
cmake_policy(VERSION 3.22)

# The folder of the torch that the `python` on PATH would import, or nothing.
function(hvdcpp_ask_python_for_torch result)
  find_program(hvdcpp_python NAMES python python3 NAMES_PER_DIR PATHS ENV PATH NO_DEFAULT_PATH NO_CACHE)
  set(folder "")
  if(hvdcpp_python)
    execute_process(
      COMMAND "${hvdcpp_python}" -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
      OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

# Defines hvdcpp::libtorch, unless the application has a LibTorch already or there is none.
function(hvdcpp_find_libtorch found)
  set(${found} TRUE PARENT_SCOPE)
  if(TARGET torch OR TARGET hvdcpp::libtorch)
    return()
  endif()
  set(search NAMES TorchConfig.cmake PATH_SUFFIXES Torch share/cmake/Torch NO_DEFAULT_PATH NO_CACHE)
  find_file(hvdcpp_config ${search} PATHS ${Torch_DIR} ${Torch_ROOT} ${CMAKE_PREFIX_PATH} ENV Torch_DIR ENV Torch_ROOT
    ENV CMAKE_PREFIX_PATH)
  if(NOT hvdcpp_config)
    # A torch from pip lies beside an hvdcpp from pip.
    hvdcpp_ask_python_for_torch(imported)
    find_file(hvdcpp_config ${search} PATHS "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../../torch" ${imported}
      ${CMAKE_SYSTEM_PREFIX_PATH})
  endif()
  cmake_path(SET root NORMALIZE "${hvdcpp_config}/../../../..")
  if(NOT hvdcpp_config OR NOT EXISTS "${root}lib/libtorch.so")
    set(${found} FALSE PARENT_SCOPE)
    return()
  endif()

  add_library(hvdcpp::libtorch INTERFACE IMPORTED)
  target_include_directories(hvdcpp::libtorch INTERFACE "${root}include" "${root}include/torch/csrc/api/include")
  file(STRINGS "${hvdcpp_config}" abi REGEX "_GLIBCXX_USE_CXX11_ABI=[01]")
  string(REGEX MATCH "_GLIBCXX_USE_CXX11_ABI=[01]" abi "${abi}")
  target_compile_definitions(hvdcpp::libtorch INTERFACE ${abi})
  # libtorch.so has no symbols, but loads the CUDA part, whose driver need not be on the machine that builds.
  target_link_libraries(hvdcpp::libtorch INTERFACE -Wl,--push-state,--no-as-needed "${root}lib/libtorch.so"
    -Wl,--pop-state "${root}lib/libtorch_cpu.so" "${root}lib/libc10.so")
  target_link_options(hvdcpp::libtorch INTERFACE LINKER:--allow-shlib-undefined)
endfunction()

# Call it at the end of the application's directory, so that find_package(Torch) may come after hvdcpp.
function(hvdcpp_link_libtorch target)
  hvdcpp_find_libtorch(found)
  target_link_libraries(${target} INTERFACE hvdcpp::hvdcpp ${CMAKE_DL_LIBS})
  if(TARGET torch)
    target_link_libraries(${target} INTERFACE torch)
  elseif(found)
    target_link_libraries(${target} INTERFACE hvdcpp::libtorch)
  endif()
endfunction()

cmake_policy(POP)
