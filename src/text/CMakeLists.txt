find_library(PCRE2_LIBRARY NAMES libpcre2-8.a pcre2-8 REQUIRED)
find_library(UTF8PROC_LIBRARY NAMES libutf8proc.a utf8proc REQUIRED)

lockstep_layer(text LINK lockstep_base nlohmann_json::nlohmann_json ${PCRE2_LIBRARY} ${UTF8PROC_LIBRARY})

include(${PROJECT_SOURCE_DIR}/cmake/xgrammar.cmake)
get_target_property(sources lockstep_text SOURCES)
if(TARGET xgrammar)
  list(FILTER sources EXCLUDE REGEX "/grammar_absent\\.cpp$")
  target_link_libraries(lockstep_text PRIVATE xgrammar)
else()
  list(FILTER sources EXCLUDE REGEX "/grammar(_reply|_rules|_schema)?\\.cpp$")
endif()
set_target_properties(lockstep_text PROPERTIES SOURCES "${sources}")
