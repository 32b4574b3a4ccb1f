// Models from the Hugging Face hub. HF_HOME, HF_HUB_CACHE, HF_TOKEN, HF_ENDPOINT and HF_HUB_OFFLINE mean what they mean
// to huggingface_hub. Names are OWNER/NAME[@REVISION], and a model's folder is its snapshot in the cache.
#pragma once

#include <filesystem>
#include <string>

namespace lockstep {

// Whether it has the config, the tokenizer and every shard.
bool is_whole_snapshot(const std::filesystem::path& snapshot);

// Asks the hub what the revision stands for now, and downloads what the cache lacks of it.
std::filesystem::path pull_model(const std::string& name);

// Takes the cached snapshot if it is whole, so that a restart never changes the weights. Else it pulls.
std::filesystem::path find_or_pull_model(const std::string& name);

}  // namespace lockstep
