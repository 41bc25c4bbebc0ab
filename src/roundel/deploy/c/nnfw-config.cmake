# Defines nnfw::nnfw, Roundel's shared library, and nnfw::static.
if(TARGET nnfw::nnfw)
  return()
endif()
get_filename_component(_nnfw_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

add_library(nnfw::nnfw SHARED IMPORTED)
set_target_properties(nnfw::nnfw PROPERTIES
  IMPORTED_LOCATION "${_nnfw_prefix}/lib/libnnfw-dev.so"
  IMPORTED_SONAME libnnfw-dev.so)

add_library(nnfw::static STATIC IMPORTED)
set_target_properties(nnfw::static PROPERTIES
  IMPORTED_LOCATION "${_nnfw_prefix}/lib/libnnfw-dev.a"
  INTERFACE_LINK_LIBRARIES "-pthread;m")

set_target_properties(nnfw::nnfw nnfw::static PROPERTIES
  INTERFACE_INCLUDE_DIRECTORIES "${_nnfw_prefix}/include;${_nnfw_prefix}/include/nnfw")
unset(_nnfw_prefix)
