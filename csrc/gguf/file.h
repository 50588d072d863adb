// The GGUF reader. It maps the file and checks every bound when it opens it.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.h"
#include "base/error.h"

namespace omni {

struct StoredTensor {
  std::string_view name;
  DType dtype;
  std::vector<int> shape;  // slowest first, as in PyTorch
  std::span<const std::byte> bytes;

  int64_t size() const;
  std::vector<float> values() const;
  // Row `index` of a matrix whose rows have `values.size()` elements.
  void read_row(int64_t index, std::span<float> values) const;
};

class GgufFile {
 public:
  // `cure` ends every error about the file.
  explicit GgufFile(const std::string& path,
                    std::string cure = "download or convert the model again");
  // Over memory that the caller keeps alive. `path` only names it in errors.
  GgufFile(const std::string& path, std::span<const std::byte> bytes);

  const std::string& path() const { return path_; }

  // Each is empty if the key is absent, and throws if its value is of another kind.
  std::optional<int64_t> integer(std::string_view key) const;
  std::optional<double> real(std::string_view key) const;
  std::optional<std::string_view> text(std::string_view key) const;
  std::optional<std::vector<int32_t>> integers(std::string_view key) const;
  std::optional<std::vector<std::string_view>> texts(std::string_view key) const;
  // A size: it must be present and positive.
  int count(std::string_view key) const;

  const StoredTensor* find(std::string_view name) const;
  // A negative extent in `shape` accepts any.
  const StoredTensor& tensor(std::string_view name, std::initializer_list<int> shape) const;
  const std::map<std::string_view, StoredTensor>& tensors() const { return tensors_; }

  // Takes a tensor's pages out of this process's resident memory. It stays readable.
  void release(const StoredTensor& tensor) const;

  template <typename... Parts>
  [[noreturn]] void reject(const Parts&... cause) const {
    fail(Fault::kModel, path_, ": ", cause..., "; ", cure_);
  }

 private:
  struct Value {
    uint32_t type;  // of the elements, for an array
    bool is_array;
    uint64_t count;
    size_t offset;
  };
  class Cursor;

  void parse();
  void parse_tensors(Cursor& cursor, uint64_t count);
  const Value* lookup(std::string_view key, bool is_array, bool is_text) const;

  std::string path_, cure_;
  std::shared_ptr<void> mapping_;
  std::span<const std::byte> bytes_;
  std::map<std::string_view, Value> values_;
  std::map<std::string_view, StoredTensor> tensors_;
};

}  // namespace omni
