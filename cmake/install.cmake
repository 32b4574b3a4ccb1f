# What `cmake --install` installs, and the two packages that CPack makes of it. docs/install.md lists the files.
include(GNUInstallDirs)
set(share ${CMAKE_INSTALL_DATADIR})

install(TARGETS lockstep)
install(FILES README.md CHANGELOG.md LICENSE TYPE DOC)
install(FILES LICENSE TYPE DOC RENAME copyright)  # where Debian looks for it
install(DIRECTORY docs deploy TYPE DOC USE_SOURCE_PERMISSIONS)
install(FILES deploy/lockstep.service DESTINATION lib/systemd/system)

# The program writes its own completions, so a cross-compiled one goes without.
function(install_completion shell folder name)
  set(script ${CMAKE_BINARY_DIR}/completion.${shell})
  install(CODE "execute_process(COMMAND \"$<TARGET_FILE:lockstep>\" completion ${shell} OUTPUT_FILE \"${script}\"
                                COMMAND_ERROR_IS_FATAL ANY)")
  install(FILES ${script} DESTINATION ${share}/${folder} RENAME ${name})
endfunction()
if(NOT CMAKE_CROSSCOMPILING)
  install_completion(bash bash-completion/completions lockstep)
  install_completion(zsh zsh/vendor-completions _lockstep)
  install_completion(fish fish/vendor_completions.d lockstep.fish)
endif()

# The notices of others' code that is compiled into the program.
set(notices ${CMAKE_INSTALL_DOCDIR}/notices)
install(FILES src/checkpoint/blocks/grids.notice DESTINATION ${notices} RENAME gguf)
foreach(package libboost1.*-dev libcli11-dev libfmt-dev libhwy-dev libjs-marked libpcre2-dev libsimdjson-dev
                libutf8proc-dev nlohmann-json3-dev)
  file(GLOB folders RELATIVE /usr/share/doc /usr/share/doc/${package})
  foreach(folder ${folders})
    file(REAL_PATH /usr/share/doc/${folder}/copyright notice)
    install(FILES ${notice} DESTINATION ${notices} RENAME ${folder} OPTIONAL)
  endforeach()
endforeach()

# The shared libraries, for a machine that lacks their packages. Of the packages, only the tarball has them.
install(CODE "set(PROGRAM \"$<TARGET_FILE:lockstep>\")
              set(LIBRARIES \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/lib/lockstep\")
              set(NOTICES \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/${notices}\")
              include(\"${PROJECT_SOURCE_DIR}/cmake/bundle.cmake\")
              include(\"${PROJECT_SOURCE_DIR}/cmake/library_notices.cmake\")"
        COMPONENT libraries EXCLUDE_FROM_ALL)

set(CPACK_GENERATOR TGZ)
find_program(DPKG_SHLIBDEPS dpkg-shlibdeps)
if(DPKG_SHLIBDEPS)
  list(APPEND CPACK_GENERATOR DEB)
endif()
set(CPACK_PACKAGE_DIRECTORY ${CMAKE_BINARY_DIR}/packages)
set(CPACK_PACKAGE_FILE_NAME lockstep-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT "The Lockstep project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "inference server whose replies never change by a bit")
set(CPACK_PACKAGE_DESCRIPTION "Serves Qwen3.8 Flash Next and its relatives over the OpenAI and Anthropic APIs,
on a CPU or an NVIDIA GPU.")
set(CPACK_STRIP_FILES ON)
set(CPACK_PROJECT_CONFIG_FILE ${PROJECT_SOURCE_DIR}/cmake/package.cmake)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS ca-certificates)
include(CPack)
