# cmake -DPROGRAM=FILE -P bundle.cmake
# Copies the shared libraries that PROGRAM needs into lib/ beside it, where its run path looks first. The C library is
# left out: it belongs with the loader of the machine that runs the program.
get_filename_component(folder ${PROGRAM} DIRECTORY)
file(REMOVE_RECURSE ${folder}/lib)
execute_process(COMMAND ldd ${PROGRAM} OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "=> /[^\n]+ \\(" entries "${listing}")

file(MAKE_DIRECTORY ${folder}/lib)
foreach(entry ${entries})
  string(REGEX REPLACE "^=> (.+) \\($" "\\1" library ${entry})
  get_filename_component(name ${library} NAME)
  if(NOT name MATCHES "^(ld-linux.*|lib(c|m|mvec|dl|rt|pthread|resolv|cuda))\\.so")
    file(COPY_FILE ${library} ${folder}/lib/${name})
  endif()
endforeach()
file(TOUCH ${folder}/lib/.bundled)
