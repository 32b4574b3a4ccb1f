# XGrammar's C++ core as the target `xgrammar`, from its source package on PyPI. pip fetches it from the index that
# it is set up for, once for all build folders. Where it cannot, there is no target and grammars are refused.
set(xgrammar_version 0.2.9)
set(xgrammar_sha256 87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90)

set(cache_home "$ENV{XDG_CACHE_HOME}")
if(NOT cache_home)
  set(cache_home "$ENV{HOME}/.cache")
endif()
set(LOCKSTEP_DOWNLOADS "${cache_home}/lockstep" CACHE PATH "Where source packages are kept")
set(archive ${LOCKSTEP_DOWNLOADS}/xgrammar-${xgrammar_version}.tar.gz)
set(folder ${CMAKE_BINARY_DIR}/xgrammar-${xgrammar_version})

set(amendments ${CMAKE_CURRENT_LIST_DIR}/xgrammar_amendments.cmake)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${amendments})

if(${amendments} IS_NEWER_THAN ${folder}/amended)
  set(found_sha256 "")
  if(EXISTS ${archive})
    file(SHA256 ${archive} found_sha256)
  endif()
  if(NOT found_sha256 STREQUAL xgrammar_sha256)
    file(WRITE ${folder}/requirement.txt "xgrammar==${xgrammar_version} --hash=sha256:${xgrammar_sha256}\n")
    execute_process(
      COMMAND python3 -m pip download --quiet --retries 1 --no-deps --no-binary xgrammar
              --requirement ${folder}/requirement.txt --dest ${LOCKSTEP_DOWNLOADS}
      RESULT_VARIABLE failed ERROR_VARIABLE reason)
    if(failed)
      message(WARNING "Building without structured output: pip could not download XGrammar. To add it, put its "
                      "source package at ${archive} and build again.\n${reason}")
      return()
    endif()
  endif()
  set(prefix xgrammar-${xgrammar_version})
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${CMAKE_BINARY_DIR}
       PATTERNS ${prefix}/cpp ${prefix}/include ${prefix}/3rdparty/picojson ${prefix}/3rdparty/dlpack/include
                ${prefix}/LICENSE ${prefix}/NOTICE)
  include(${amendments})
  file(TOUCH ${folder}/amended)
endif()

# A few translation units, so that its headers are parsed only a few times.
# minimax_m3.cc stands alone, since one of its private names clashes with another file's.
file(GLOB rest RELATIVE ${folder} ${folder}/cpp/*.cc ${folder}/cpp/support/*.cc ${folder}/cpp/converter_ext/*.cc)
set(masks earley_parser grammar_matcher grammar_compiler compiled_grammar tokenizer_info)
list(TRANSFORM masks REPLACE ".+" "cpp/\\0.cc")
set(alone cpp/converter_ext/minimax_m3.cc)
list(REMOVE_ITEM rest ${masks} ${alone})
foreach(unit masks rest)
  list(TRANSFORM ${unit} REPLACE ".+" "#include \"\\0\"\n")
  string(JOIN "" text ${${unit}})
  file(CONFIGURE OUTPUT ${folder}/${unit}.cc CONTENT "${text}")
endforeach()

add_library(xgrammar STATIC ${folder}/masks.cc ${folder}/rest.cc ${folder}/${alone})
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 UNITY_BUILD OFF EXPORT_COMPILE_COMMANDS OFF
                                          NOTICES "${folder}/LICENSE;${folder}/NOTICE")
target_compile_options(xgrammar PRIVATE -O1 -w -fno-sanitize=all)
target_compile_definitions(xgrammar PRIVATE XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_LOG_CUSTOMIZE=1)
target_include_directories(xgrammar SYSTEM PUBLIC ${folder}/include ${folder}/3rdparty/dlpack/include
                           PRIVATE ${folder}/3rdparty/picojson)
target_link_libraries(xgrammar PRIVATE Threads::Threads)
