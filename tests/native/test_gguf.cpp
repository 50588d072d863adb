// Seeded damage to a GGUF file: the reader must refuse it in one line, or stay inside it.
#include <cstring>
#include <random>

#include "check.h"
#include "gguf/file.h"

namespace {

using namespace omni;
using testing::check;

struct Writer {
  std::vector<std::byte> bytes;

  template <typename... Numbers>
  void add(Numbers... numbers) {
    (raw(&numbers, sizeof numbers), ...);
  }
  void text(std::string_view value) {
    add(uint64_t{value.size()});
    raw(value.data(), value.size());
  }
  void raw(const void* from, size_t count) {
    bytes.resize(bytes.size() + count);
    std::memcpy(&bytes[bytes.size() - count], from, count);
  }
};

// Returns the length of the header.
size_t write_sample(Writer& file) {
  file.raw("GGUF", 4);
  file.add(3u, uint64_t{std::size(kDTypes)}, uint64_t{6});
  file.text("general.alignment"), file.add(4u, 32u);
  file.text("count"), file.add(10u, uint64_t{36});
  file.text("real"), file.add(6u, 0.5f);
  file.text("text"), file.add(8u), file.text("qwen3");
  file.text("integers"), file.add(9u, 5u, uint64_t{3}, 1, -2, 3);
  file.text("texts"), file.add(9u, 8u, uint64_t{2}), file.text("a"), file.text("bc");
  uint64_t offset = 0;
  for (const DTypeTraits& type : kDTypes) {
    file.text(type.name);
    file.add(2u, uint64_t{256}, uint64_t{2}, type.dtype, offset);
    offset += byte_size(type.dtype, 512);
    if (type.dtype != DType::kQ6_K) offset += -offset % 32;
  }
  const size_t header = file.bytes.size();
  file.bytes.resize(header + -header % 32 + offset, std::byte{0x3c});
  return header;
}

// Reads all that the file offers. A copy of exactly its size lets a sanitizer see any overrun.
bool opens(std::span<const std::byte> source) {
  const std::vector<std::byte> bytes(source.begin(), source.end());
  try {
    const GgufFile file("sample.gguf", bytes);
    file.count("count"), file.real("real"), file.integers("integers");
    std::string all(file.text("text").value_or(""));
    for (const auto text : file.texts("texts").value_or(std::vector<std::string_view>()))
      all += text;
    for (const auto& [name, tensor] : file.tensors()) tensor.values();
    return true;
  } catch (const Error& error) {
    const std::string_view message = error.what();
    check(error.fault() == Fault::kModel && message.starts_with("sample.gguf: ") &&
              message.find('\n') == message.npos,
          "a malformed error: ", message);
    return false;
  }
}

}  // namespace

int main() {
  Writer sample;
  const size_t header = write_sample(sample);
  const GgufFile whole("sample.gguf", sample.bytes);
  check(whole.count("count") == 36 && whole.real("real") == 0.5 && whole.text("text") == "qwen3" &&
            whole.integers("integers") == std::vector{1, -2, 3} &&
            whole.texts("texts")->back() == "bc" &&
            whole.tensor("Q4_K", {2, 256}).bytes.size() == 288,
        "the undamaged file reads back");

  for (size_t length = 0; length < sample.bytes.size(); ++length) {
    check(!opens(std::span(sample.bytes).first(length)), "a file cut to ", length, " bytes opens");
  }

  std::mt19937_64 random(1);
  int accepted = 0;
  constexpr int kTrials = 30000;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::vector<std::byte> bytes = sample.bytes;
    for (int change = 0; change <= trial % 3; ++change) {
      const uint64_t values[] = {
          0, ~0ull, 1ull << random() % 64, (1ull << random() % 64) - 1, random() % 40, random()};
      std::memcpy(&bytes[random() % header], &values[random() % std::size(values)],
                  1 << random() % 4);
    }
    accepted += opens(bytes);
  }
  check(accepted > kTrials / 100 && accepted < kTrials / 2, "the damage is not varied: ", accepted,
        " files opened");
  return testing::finish();
}
