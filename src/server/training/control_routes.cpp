#include "server/training/control_routes.h"

#include <sstream>

#include "server/training/update_check.h"
#include "server/training/weight_keeper.h"

namespace lockstep {
namespace {

constexpr size_t kMostLabelBytes = 256;

WeightKeeper& keeper_of(const Call& call) {
  if (call.service.keeper == nullptr)
    throw ApiError(403, "this route changes the server, which needs --allow-updates FOLDER");
  return *call.service.keeper;
}

// vLLM takes these in the query, and SGLang in the body. They are plain words.
std::vector<std::string> parameters(const Call& call, const std::string& name) {
  std::vector<std::string> values;
  std::istringstream query(call.request.query);
  for (std::string pair; std::getline(query, pair, '&');) {
    if (pair.starts_with(name + "=")) values.push_back(pair.substr(name.size() + 1));
  }
  const Field field = call.body[name];
  for (const Field& item : field.is_list() ? field.items() : std::vector{field}) {
    if (item) values.push_back(item.any_text());
  }
  return values;
}

std::string parameter(const Call& call, const std::string& name, const std::string& fallback) {
  const std::vector<std::string> values = parameters(call, name);
  return values.empty() ? fallback : values.front();
}

bool is_true(const std::string& word) { return word == "true" || word == "True" || word == "1"; }

OpenRequests open_requests_of(const Call& call, const std::string& fallback) {
  const std::string mode = parameter(call, "mode", fallback);
  if (mode == "wait") return OpenRequests::kWait;
  if (mode == "abort") return OpenRequests::kAbort;
  if (mode == "keep" || mode == "retract" || mode == "in_place") return OpenRequests::kKeep;
  throw ApiError(400, "mode must be wait, abort or keep", "mode");
}

std::string label_of(const Field& field) {
  std::string label = field.any_text();
  if (label.size() > kMostLabelBytes) field.refuse(fmt::format("is longer than {} bytes", kMostLabelBytes));
  return label;
}

// Runs `read` on the folder that a field names. What it throws is that folder's fault.
template <typename Read>
auto with_folder(const Call& call, const Field& field, const Read& read) {
  try {
    return read(folder_under(call.service.options.update_folder, field.text()));
  } catch (const ApiError&) {
    throw;
  } catch (const std::runtime_error& error) {
    throw refusal_by("the loader", field.path(), Error(valid_utf8(error.what())));
  }
}

std::string update_from(const Call& call, const Field& path) {
  WeightKeeper& keeper = keeper_of(call);
  const OpenRequests open =
      open_requests_of(call, call.body["abort_all_requests"].boolean_or(false) ? "abort" : "wait");
  const std::string label = label_of(call.body["weight_version"]);
  return with_folder(call, path, [&](const std::filesystem::path& folder) {
    return keeper.update(folder, label, open, call.check_client);
  });
}

Json status(const char* word) { return Json::object({{"status", word}}); }

}  // namespace

Json pause_server(const Call& call) {
  WeightKeeper& keeper = keeper_of(call);
  keeper.pause(is_true(parameter(call, "wait_for_inflight_requests", "")) ? OpenRequests::kWait
                                                                          : open_requests_of(call, "abort"),
               call.check_client);
  if (is_true(parameter(call, "clear_cache", "true"))) keeper.clear_cache();
  return status("paused");
}

Json pause_generation(const Call& call) {
  WeightKeeper& keeper = keeper_of(call);
  keeper.pause(open_requests_of(call, "abort"), call.check_client);
  return status("ok").set("message", "Generation is paused.");
}

Json resume_server(const Call& call) {
  keeper_of(call).resume();
  return status(call.request.path.starts_with("/resume") ? "resumed" : "ok");
}

Json abort_requests(const Call& call) {
  keeper_of(call);
  if (!call.body["abort_all"].boolean_or(false))
    call.body["abort_all"].refuse("must be true: to end one request, hang up on it");
  call.service.engine.abort_open();
  return status("ok");
}

Json reset_prefix_cache(const Call& call) {
  keeper_of(call).clear_cache();
  return Json::object({{"success", true}});
}

Json sleep_server(const Call& call) {
  WeightKeeper& keeper = keeper_of(call);
  const std::string level = parameter(call, "level", "1");
  if (level != "0" && level != "1" && level != "2") throw ApiError(400, "level must be 0, 1 or 2", "level");
  keeper.sleep(level != "0", open_requests_of(call, "abort"), call.check_client);
  return status("sleeping").set("level", std::stoi(level));
}

Json wake_server(const Call& call) {
  WeightKeeper& keeper = keeper_of(call);
  const std::vector<std::string> tags = parameters(call, "tags");
  Json named = Json::list();
  for (const std::string& tag : tags) {
    if (tag != "weights" && tag != "kv_cache" && tag != "cuda_graph" && tag != "scheduling")
      throw ApiError(400, "tags must be weights, kv_cache, cuda_graph or scheduling", "tags");
    named.push(tag);
  }
  keeper.wake(tags);
  return status(keeper.is_asleep() ? "sleeping" : "awake").set("tags", tags.empty() ? Json() : named);
}

Json update_weights(const Call& call) {
  if (call.body["update_info"]) refuse_weight_transfer(call);
  return status("ok").set("weight_version", update_from(call, call.body["weight_dir"]));
}

void update_weights_from_disk(const Call& call, Responder& responder) {
  keeper_of(call);
  const auto answer = [&](int code, const std::string& message, std::string_view note) {
    log_request(call.service.options.log, call.request, code, {}, note);
    responder.respond(
        code, kJsonType,
        Json::object(
            {{"success", code == 200}, {"message", message}, {"num_paused_requests", call.service.open_replies.load()}})
            .text());
  };
  try {
    answer(200, fmt::format("The weights are now version {}.", update_from(call, call.body["model_path"])), "");
  } catch (const ApiError& error) {
    answer(error.status(), error.what(), error.reason());
  }
}

Json refuse_weight_transfer(const Call& call) {
  keeper_of(call);
  throw ApiError(400,
                 "weights are not taken over NCCL: save them to a folder, and send /update_weights its weight_dir");
}

Json load_lora_adapter(const Call& call) {
  WeightKeeper& keeper = keeper_of(call);
  const std::string name = label_of(call.body["lora_name"]);
  with_folder(call, call.body["lora_path"],
              [&](const std::filesystem::path& folder) { keeper.load_adapter(name, folder); });
  return status("ok").set("success", true);
}

Json unload_lora_adapter(const Call& call) {
  WeightKeeper& keeper = keeper_of(call);
  if (!keeper.unload_adapter(call.body["lora_name"].text()))
    throw ApiError(404, "lora_name names no adapter that is loaded", "lora_name");
  return status("ok").set("success", true);
}

Json report_pause(const Call& call) {
  const WeightKeeper* keeper = call.service.keeper;
  if (call.request.path.starts_with("/is_paused"))
    return Json::object({{"is_paused", keeper != nullptr && (keeper->is_paused() || keeper->is_asleep())}});
  return Json::object({{"is_sleeping", keeper != nullptr && keeper->is_asleep()}});
}

Json report_loads(const Call& call) {
  const EngineStats stats = call.service.stats();
  const Json load = Json::object({{"num_reqs", stats.running + stats.waiting},
                                  {"num_running_reqs", stats.running},
                                  {"num_waiting_reqs", stats.waiting}});
  return Json::object({{"loads", Json::list({load})}, {"aggregate", load}});
}

Json report_server_info(const Call& call) {
  const Service& service = call.service;
  const Json model =
      Json::object({{"logprobs_mode", service.options.logprobs_mode == LogprobsMode::kProcessed ? "processed_logprobs"
                                                                                                : "raw_logprobs"}});
  return Json::object({{"model_path", service.name},
                       {"served_model_name", service.name},
                       {"context_length", service.engine.context()},
                       {"weight_version", service.edition.get()->weights->label},
                       {"tp_size", 1},
                       {"dp_size", 1},
                       {"world_size", 1},
                       {"vllm_config", Json::object({{"model_config", model}, {"weight_transfer_config", Json()}})}});
}

}  // namespace lockstep
