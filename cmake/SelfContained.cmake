include(CheckLinkerFlag)
check_linker_flag(CXX -static-libstdc++ HVDCPP_HAS_STATIC_LIBSTDCXX)

# Gives a library a private C++ runtime and hides all but what `version_script` exports, so that it loads
# beside any application's or any torch's own.
function(hvdcpp_make_self_contained target version_script)
  cmake_path(ABSOLUTE_PATH version_script)
  if(HVDCPP_HAS_STATIC_LIBSTDCXX)
    target_link_options(${target} PRIVATE -static-libstdc++)
  endif()
  target_link_options(${target} PRIVATE LINKER:--version-script=${version_script} LINKER:--gc-sections)
  set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS ${version_script})
endfunction()
