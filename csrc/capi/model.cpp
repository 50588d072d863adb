#include <filesystem>

#include "capi/boundary.h"
#include "gguf/names.h"
#include "loader/memory_plan.h"

using namespace omni;
using namespace omni::capi;

namespace {

namespace fs = std::filesystem;

fs::path find_decoder(const fs::path& folder, const char* wanted) {
  std::vector<std::string> names;
  std::error_code failure;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, failure))
    names.push_back(entry.path().filename().string());
  OMNI_REQUIRE(!failure, kModel, folder.string(), ": cannot read it (", failure.message(), ")");
  const bool is_chosen = wanted && *wanted;
  const std::string_view quant = is_chosen ? wanted : kDefaultQuant;
  const std::vector<std::string> files = choose_decoder(names, quant, folder.string());
  OMNI_REQUIRE(
      !files.empty(), kModel, folder.string(),
      ": it has no decoder's .gguf file; download the GGUF files, or run omni-cpp convert");
  if (is_chosen && !is_named_for(files.front(), quant)) {
    log(OMNI_LOG_WARNING, join_text("there is no ", quant, " decoder in ", folder.string(), ", so ",
                                    files.front(), " is used"));
  }
  return folder / files.front();
}

Precisions to_precisions(const omni_model_options& options) {
  const Precision all = options.exact > 0 ? Precision::kExact : Precision::kFast;
  if (!options.speech_precision) return all;
  const std::string_view speech = options.speech_precision;
  OMNI_CHECK(speech == "fast" || speech == "exact", "speech_precision cannot be '", speech,
             "'; choose from fast, exact");
  return {all, speech == "exact" ? Precision::kExact : Precision::kFast};
}

}  // namespace

void omni_model_options_init(omni_model_options* options, size_t size) {
  write_options(options, size, {.threads = OMNI_DEFAULT, .vision = 1, .audio = 1, .speech = 1});
}

omni_status omni_model_load(const char* path, const omni_model_options* given, omni_model** model) {
  return create(model, [&] {
    OMNI_NEED(path);
    const auto options = read_options(given, omni_model_options_init, "omni_model_options");
    std::error_code ignored;
    const fs::path decoder =
        fs::is_directory(path, ignored) ? find_decoder(path, options.quant) : fs::path(path);
    const ModelOptions files = {.folder = decoder.parent_path().string(),
                                .decoder = decoder.string(),
                                .vision = options.vision != 0,
                                .audio = options.audio != 0,
                                .speech = options.speech != 0,
                                .eight_bit_cache = options.eight_bit_cache > 0};
    auto device = open_device(options.device ? options.device : "auto", to_precisions(options),
                              unless_default<int>(options.threads).value_or(0));
    if (!device->notice().empty()) log(OMNI_LOG_WARNING, device->notice());
    auto handle = std::make_unique<omni_model>();
    handle->runtime = std::make_shared<Runtime>(load_model(std::move(device), files));
    handle->device = handle->runtime->model().device().description();
    log(OMNI_LOG_WARNING, handle->runtime->model().reservation().notice);
    find_default_voice(*handle, files.folder);
    log(OMNI_LOG_INFO, join_text("loaded ", files.decoder, " on ", handle->device));
    return handle.release();
  });
}

void omni_model_free(omni_model* model) { delete model; }

const char* omni_model_device(const omni_model* model) {
  return model ? model->device.c_str() : "";
}

omni_status omni_model_tokenize(const omni_model* model, const char* text, int32_t special,
                                int32_t* tokens, size_t capacity, size_t* count) {
  return guard([&] {
    OMNI_NEED(model);
    OMNI_NEED(text);
    OMNI_NEED(count);
    if (capacity > 0) OMNI_NEED(tokens);
    const Tokens all = model->runtime->model().tokenizer().encode(text, special > 0);
    std::copy_n(all.begin(), std::min(capacity, all.size()), tokens);
    *count = all.size();
  });
}
