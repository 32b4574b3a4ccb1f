find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)
find_package(GIF REQUIRED)
find_library(WEBP_LIBRARY webp REQUIRED)
find_library(WEBP_DEMUX_LIBRARY webpdemux REQUIRED)

lockstep_layer(media OPTIMIZE -O3 LINK lockstep_base)
target_link_libraries(lockstep_media PRIVATE JPEG::JPEG PNG::PNG GIF::GIF ${WEBP_DEMUX_LIBRARY} ${WEBP_LIBRARY})
