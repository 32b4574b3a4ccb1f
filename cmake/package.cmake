# CPack reads this once for each kind of package. The tarball also gets the shared libraries.
if(CPACK_GENERATOR STREQUAL TGZ)
  list(GET CPACK_INSTALL_CMAKE_PROJECTS 0 build)
  list(APPEND CPACK_INSTALL_CMAKE_PROJECTS ${build} lockstep libraries /)
endif()
