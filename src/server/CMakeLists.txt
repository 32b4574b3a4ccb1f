find_package(Boost 1.74 REQUIRED CONFIG)

lockstep_layer(server LINK lockstep_engine lockstep_text lockstep_checkpoint lockstep_base Boost::headers)
if(Boost_VERSION VERSION_LESS 1.81)
  target_compile_definitions(lockstep_server PRIVATE BOOST_BEAST_USE_STD_STRING_VIEW)
endif()

include(${PROJECT_SOURCE_DIR}/cmake/embed.cmake)
file(GLOB web_ui_files CONFIGURE_DEPENDS web_ui/*.html web_ui/*.css web_ui/*.js web_ui/*.svg)
find_file(LOCKSTEP_MARKED marked.min.js PATHS /usr/share/javascript/marked NO_CMAKE_FIND_ROOT_PATH
          DOC "marked.min.js, the Markdown lexer that the page uses")
if(LOCKSTEP_MARKED)
  list(APPEND web_ui_files ${LOCKSTEP_MARKED})
else()
  message(WARNING "The page will show Markdown as plain text: install libjs-marked, or set LOCKSTEP_MARKED")
endif()
lockstep_embed_web_ui(lockstep_server ${web_ui_files})
