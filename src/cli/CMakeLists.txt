# The subcommands register themselves, so they are linked as objects: an archive would drop them.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(lockstep ${sources})
target_include_directories(lockstep PRIVATE ${PROJECT_SOURCE_DIR}/src)
# The linker keeps the first copy of each inline function, so unoptimized ones here would slow every layer.
target_compile_options(lockstep PRIVATE ${LOCKSTEP_HOST_FLAGS} -O1)
set_source_files_properties(main.cpp PROPERTIES COMPILE_DEFINITIONS LOCKSTEP_VERSION="${PROJECT_VERSION}")
foreach(layer server diagnostics engine ranks models cuda cpu ops text checkpoint base)
  target_link_libraries(lockstep PRIVATE $<TARGET_NAME_IF_EXISTS:lockstep_${layer}>)
endforeach()

find_path(LIBEDIT_INCLUDE_DIR histedit.h REQUIRED)
find_library(LIBEDIT_LIBRARY edit REQUIRED)
target_include_directories(lockstep SYSTEM PRIVATE ${LIBEDIT_INCLUDE_DIR})
target_link_libraries(lockstep PRIVATE ${LIBEDIT_LIBRARY})
# fmt 8 must define its formatters before any file of a unity build has used one.
target_compile_options(lockstep PRIVATE "SHELL:-include fmt/format.h")
