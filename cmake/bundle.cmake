# cmake -DPROGRAM=FILE -DLIBRARIES=FOLDER -P bundle.cmake
# Fills FOLDER with the shared libraries that PROGRAM needs. The C library is left out: it belongs with the loader of
# the machine that runs the program.
file(REMOVE_RECURSE ${LIBRARIES})
execute_process(COMMAND ldd ${PROGRAM} OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "=> /[^\n]+ \\(" entries "${listing}")

file(MAKE_DIRECTORY ${LIBRARIES})
foreach(entry ${entries})
  string(REGEX REPLACE "^=> (.+) \\($" "\\1" library ${entry})
  get_filename_component(name ${library} NAME)
  if(NOT name MATCHES "^(ld-linux.*|lib(c|m|mvec|dl|rt|pthread|resolv|cuda))\\.so")
    file(COPY_FILE ${library} ${LIBRARIES}/${name})
  endif()
endforeach()
