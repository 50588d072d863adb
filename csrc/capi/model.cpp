#include <filesystem>

#include "capi/boundary.h"
#include "session/device.h"

using namespace omni;
using namespace omni::capi;

namespace {

namespace fs = std::filesystem;

std::string lower_case(std::string text) {
  for (char& letter : text) letter += letter >= 'A' && letter <= 'Z' ? 'a' - 'A' : 0;
  return text;
}

// A lone decoder is taken whatever its type, as in sources.py.
fs::path pick_decoder(const fs::path& folder, const std::string& quant) {
  std::vector<fs::path> decoders, named;
  std::error_code failure;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, failure)) {
    const std::string name = lower_case(entry.path().filename().string());
    if (name.starts_with('.') || !name.ends_with(".gguf")) continue;
    decoders.push_back(entry.path());
    for (const char* separator : {"-", ".", "_"}) {
      if (name.ends_with(separator + lower_case(quant) + ".gguf")) named.push_back(entry.path());
    }
  }
  OMNI_REQUIRE(!failure, kModel, folder.string(), ": cannot read it (", failure.message(), ")");
  OMNI_REQUIRE(
      !decoders.empty(), kModel, folder.string(),
      ": it has no decoder's .gguf file; download the GGUF files, or run omni-cpp convert");
  if (decoders.size() == 1) return decoders.front();
  OMNI_REQUIRE(named.size() == 1, kModel, folder.string(), ": ", named.size(), " of its ",
               decoders.size(), " decoders are ", quant,
               "; choose another quant, or give the file itself");
  return named.front();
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
    const fs::path decoder = fs::is_directory(path, ignored)
                                 ? pick_decoder(path, options.quant ? options.quant : "Q4_K_M")
                                 : fs::path(path);
    const ModelOptions files = {.folder = decoder.parent_path().string(),
                                .decoder = decoder.string(),
                                .vision = options.vision != 0,
                                .audio = options.audio != 0,
                                .speech = options.speech != 0,
                                .eight_bit_cache = options.eight_bit_cache > 0};
    auto device = open_device(options.device ? options.device : "auto",
                              options.exact > 0 ? Precision::kExact : Precision::kFast,
                              unless_default<int>(options.threads).value_or(0));
    if (!device->notice().empty()) log(OMNI_LOG_WARNING, device->notice());
    auto handle = std::make_unique<omni_model>();
    handle->model = std::make_shared<Model>(std::move(device), files);
    handle->device = handle->model->device().description();
    if (!handle->model->notice().empty()) log(OMNI_LOG_WARNING, handle->model->notice());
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
    const Tokens all = model->model->tokenizer().encode(text, special > 0);
    std::copy_n(all.begin(), std::min(capacity, all.size()), tokens);
    *count = all.size();
  });
}
