// Videos as the tower takes them. Errors go on from "it", which is the video.
#pragma once

#include <functional>
#include <string_view>

#include "media/sizes.h"

namespace lockstep {

// Takes the chosen frames of a video one by one, and makes a picture of each two.
class FramePairs {
 public:
  // `check_rows` is told the rows of all pictures once the first frame has come, and may throw.
  FramePairs(std::vector<int> chosen, double frames_per_second, const SizeRules& rules,
             std::function<void(int64_t)> check_rows);

  void add(Image frame);
  [[nodiscard]] size_t added() const { return added_; }
  // Once all have been added.
  Sight finish();

 private:
  void add_fitted(Image frame);

  std::vector<int> chosen_;
  double frames_per_second_;
  const SizeRules& rules_;
  std::function<void(int64_t)> check_rows_;
  ImageSize size_;
  size_t added_ = 0;
  std::vector<Image> pair_;
  Sight sight_;
};

// Through ffmpeg. `check` is called while that runs, and may throw.
Sight decode_video(std::string_view file, const SizeRules& rules, const std::function<void(int64_t)>& check_rows,
                   const std::function<void()>& check);

}  // namespace lockstep
