# Defines web_ui_files(), of server/web_ui/web_ui_files.h, in TARGET, with the text of each file under its name. The source is
# written while configuring, so that linters find it, and is compiled apart, so that an edit to the page is quick.
function(lockstep_embed_web_ui target)
  set(entries "")
  foreach(path ${ARGN})
    get_filename_component(name ${path} NAME)
    file(READ ${path} text)
    string(APPEND entries "      {\"${name}\", R\"end_of_the_file(${text})end_of_the_file\"},\n")
  endforeach()
  set(source ${CMAKE_CURRENT_BINARY_DIR}/web_ui_files.cpp)
  file(WRITE ${source}.new
       "#include \"server/web_ui/web_ui_files.h\"\n\nstd::span<const lockstep::WebUiFile> lockstep::web_ui_files() {\n"
       "  static constexpr WebUiFile kFiles[] = {\n${entries}  };\n  return kFiles;\n}\n")
  file(COPY_FILE ${source}.new ${source} ONLY_IF_DIFFERENT)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
  set_source_files_properties(${source} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_sources(${target} PRIVATE ${source})
endfunction()
