lockstep_tests(media LINK lockstep_media)
