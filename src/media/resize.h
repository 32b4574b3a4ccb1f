#pragma once

#include "media/picture.h"

namespace lockstep {

// Bicubic, in integers, the width first: the bytes of Pillow 12, on every machine.
Image resized(Image image, ImageSize size);

}  // namespace lockstep
