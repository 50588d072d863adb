#include "gguf/file.h"

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cmath>
#include <cstring>

#include "base/posix.h"
#include "gguf/blocks.h"

namespace omni {
namespace {

enum ValueType : uint32_t {
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kF32,
  kBool,
  kString,
  kArray,
  kU64,
  kI64,
  kF64
};
// The least that one value of each type takes.
constexpr int kValueBytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8};

// Names come from the file, and must not break a one-line message.
std::string printable(std::string_view name) {
  std::string text(name.substr(0, 80));
  std::ranges::replace_if(text, [](char c) { return c < ' ' || c > '~'; }, '?');
  return text;
}

template <typename Shape>
std::string format_shape(const Shape& shape) {
  std::string text;
  for (const int extent : shape) {
    text += (text.empty() ? "" : ", ") + (extent < 0 ? "any" : std::to_string(extent));
  }
  return join_text("[", text, "]");
}

}  // namespace

class GgufFile::Cursor {
 public:
  Cursor(const GgufFile& file, size_t offset) : file_(file), offset_(offset) {}

  size_t offset() const { return offset_; }

  void expect(uint64_t count, size_t bytes_each) const {
    if (count > (file_.bytes_.size() - offset_) / bytes_each) {
      file_.reject("the file is cut off or damaged: its header runs past its end");
    }
  }

  const std::byte* skip(uint64_t count, size_t bytes_each = 1) {
    expect(count, bytes_each);
    const std::byte* start = file_.bytes_.data() + offset_;
    offset_ += count * bytes_each;
    return start;
  }

  template <typename T>
  T read() {
    T value;
    std::memcpy(&value, skip(sizeof value), sizeof value);
    return value;
  }

  std::string_view read_text() {
    const auto size = read<uint64_t>();
    return {reinterpret_cast<const char*>(skip(size)), size};
  }

  double read_number(uint32_t type) {
    // clang-format off
    switch (type) {
      case kI8: return read<int8_t>();
      case kU16: return read<uint16_t>();
      case kI16: return read<int16_t>();
      case kU32: return read<uint32_t>();
      case kI32: return read<int32_t>();
      case kF32: return read<float>();
      case kU64: return read<uint64_t>();
      case kI64: return read<int64_t>();
      case kF64: return read<double>();
      default: return read<uint8_t>();
    }
    // clang-format on
  }

  int64_t read_integer(uint32_t type, std::string_view key, double limit) {
    const double value = read_number(type);
    if (!(std::abs(value) <= limit) || value != std::trunc(value)) {
      file_.reject("key ", key, " holds ", value, " where a whole number belongs");
    }
    return static_cast<int64_t>(value);
  }

 private:
  const GgufFile& file_;
  size_t offset_;
};

int64_t StoredTensor::size() const {
  int64_t count = 1;
  for (const int extent : shape) count *= extent;
  return count;
}

std::vector<float> StoredTensor::values() const {
  std::vector<float> result(size());
  dequantize(dtype, bytes.data(), result);
  return result;
}

void StoredTensor::read_row(int64_t index, std::span<float> values) const {
  const size_t row_bytes = byte_size(dtype, values.size());
  OMNI_CHECK(index >= 0 && (index + 1) * row_bytes <= bytes.size(), name, " has no row ", index);
  dequantize(dtype, bytes.data() + index * row_bytes, values);
}

GgufFile::GgufFile(const std::string& path, std::string cure)
    : path_(path), cure_(std::move(cure)) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) reject("cannot open it: ", std::strerror(errno));
  struct stat status = {};
  fstat(descriptor, &status);
  const size_t size = S_ISREG(status.st_mode) ? status.st_size : 0;
  void* base = size ? mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0) : nullptr;
  const int problem = errno;
  close(descriptor);
  if (size == 0) reject("it is empty, or not a file");
  OMNI_REQUIRE(base != MAP_FAILED, kDevice, path, ": cannot map it: ", std::strerror(problem),
               "; raise this process's memory limit, or copy the model to a local disk");
  mapping_ = {base, [size](void* start) { munmap(start, size); }};
  bytes_ = {static_cast<const std::byte*>(base), size};
  parse();
}

GgufFile::GgufFile(const std::string& path, std::span<const std::byte> bytes)
    : path_(path), bytes_(bytes) {
  parse();
}

void GgufFile::parse() {
  const std::string_view start(reinterpret_cast<const char*>(bytes_.data()),
                               std::min<size_t>(bytes_.size(), 40));
  if (!start.starts_with("GGUF")) {
    reject("it is not a GGUF file: it begins with \"", printable(start), "\"");
  }
  Cursor cursor(*this, 4);
  const auto version = cursor.read<uint32_t>();
  if (version != 2 && version != 3) reject("GGUF version ", version, " is not 2 or 3");
  const auto tensor_count = cursor.read<uint64_t>();
  const auto key_count = cursor.read<uint64_t>();

  for (uint64_t index = 0; index < key_count; ++index) {
    const std::string_view key = cursor.read_text();
    Value value = {.type = cursor.read<uint32_t>(), .is_array = false, .count = 1};
    if (value.type == kArray) {
      value.is_array = true;
      value.type = cursor.read<uint32_t>();
      value.count = cursor.read<uint64_t>();
    }
    if (value.type > kF64 || value.type == kArray) {
      reject("key ", printable(key), " has the unsupported type ", value.type);
    }
    value.offset = cursor.offset();
    if (value.type == kString) {
      for (uint64_t item = 0; item < value.count; ++item) cursor.read_text();
    } else {
      cursor.skip(value.count, kValueBytes[value.type]);
    }
    values_[key] = value;
  }
  parse_tensors(cursor, tensor_count);
}

void GgufFile::parse_tensors(Cursor& cursor, uint64_t count) {
  std::vector<std::pair<StoredTensor, uint64_t>> entries;
  for (uint64_t index = 0; index < count; ++index) {
    StoredTensor tensor = {.name = cursor.read_text()};
    const std::string name = printable(tensor.name);
    const auto rank = cursor.read<uint32_t>();
    if (rank < 1 || rank > 4) reject("tensor ", name, " has ", rank, " dimensions");
    double size = 1;
    for (uint32_t axis = 0; axis < rank; ++axis) {
      const auto extent = cursor.read<uint64_t>();
      size *= extent;
      if (extent == 0 || extent > 1 << 28 || size > 0x1p40) {
        reject("tensor ", name, " has an impossible size");
      }
      tensor.shape.insert(tensor.shape.begin(), static_cast<int>(extent));
    }
    const auto type = cursor.read<uint32_t>();
    const auto dtype = dtype_from_id(type);
    OMNI_REQUIRE(dtype, kModel, path_, ": tensor ", name, " has the unsupported GGUF type ", type,
                 "; use an F16, Q8_0, Q6_K, Q5 or Q4 file");
    tensor.dtype = *dtype;
    if (tensor.shape.back() % traits(*dtype).block_values) {
      reject("the rows of tensor ", name, " are not whole ", traits(*dtype).name, " blocks");
    }
    entries.emplace_back(std::move(tensor), cursor.read<uint64_t>());
  }

  const int64_t alignment = integer("general.alignment").value_or(32);
  if (alignment <= 0 || alignment > 1 << 20) reject("its alignment is ", alignment);
  const size_t start = (cursor.offset() + alignment - 1) / alignment * alignment;
  const auto data = bytes_.subspan(std::min(start, bytes_.size()));
  for (auto& [tensor, offset] : entries) {
    const size_t size = byte_size(tensor.dtype, tensor.size());
    if (offset > data.size() || size > data.size() - offset) {
      reject("the file is cut off or damaged: tensor ", printable(tensor.name),
             " lies outside its ", bytes_.size(), " bytes");
    }
    tensor.bytes = data.subspan(offset, size);
    if (!tensors_.emplace(tensor.name, tensor).second) {
      reject("tensor ", printable(tensor.name), " occurs twice");
    }
  }
}

const GgufFile::Value* GgufFile::lookup(std::string_view key, bool is_array, bool is_text) const {
  const auto entry = values_.find(key);
  if (entry == values_.end()) return nullptr;
  const Value& value = entry->second;
  if (value.is_array != is_array || (value.type == kString) != is_text) {
    reject("key ", printable(key), " has the wrong type");
  }
  return &value;
}

std::optional<int64_t> GgufFile::integer(std::string_view key) const {
  const Value* value = lookup(key, false, false);
  if (!value) return std::nullopt;
  return Cursor(*this, value->offset).read_integer(value->type, key, UINT32_MAX);
}

std::optional<double> GgufFile::real(std::string_view key) const {
  const Value* value = lookup(key, false, false);
  if (!value) return std::nullopt;
  return Cursor(*this, value->offset).read_number(value->type);
}

std::optional<std::string_view> GgufFile::text(std::string_view key) const {
  const Value* value = lookup(key, false, true);
  if (!value) return std::nullopt;
  return Cursor(*this, value->offset).read_text();
}

std::optional<std::vector<int32_t>> GgufFile::integers(std::string_view key) const {
  const Value* value = lookup(key, true, false);
  if (!value) return std::nullopt;
  Cursor cursor(*this, value->offset);
  std::vector<int32_t> result(value->count);
  for (int32_t& item : result) item = cursor.read_integer(value->type, key, INT32_MAX);
  return result;
}

std::optional<std::vector<std::string_view>> GgufFile::texts(std::string_view key) const {
  const Value* value = lookup(key, true, true);
  if (!value) return std::nullopt;
  Cursor cursor(*this, value->offset);
  std::vector<std::string_view> result(value->count);
  for (std::string_view& item : result) item = cursor.read_text();
  return result;
}

int GgufFile::count(std::string_view key) const {
  const auto value = integer(key);
  if (!value) reject("key ", key, " is missing, so this is not the expected part of the model");
  if (*value <= 0 || *value > 1 << 24) reject("key ", key, " has the impossible value ", *value);
  return static_cast<int>(*value);
}

const StoredTensor* GgufFile::find(std::string_view name) const {
  const auto entry = tensors_.find(name);
  return entry == tensors_.end() ? nullptr : &entry->second;
}

const StoredTensor& GgufFile::tensor(std::string_view name,
                                     std::initializer_list<int> shape) const {
  const StoredTensor* found = find(name);
  if (!found) reject("tensor ", name, " is missing, so this is not the expected part of the model");
  if (!std::ranges::equal(found->shape, shape, [](int a, int b) { return b < 0 || a == b; })) {
    reject("tensor ", name, " has the shape ", format_shape(found->shape), " where ",
           format_shape(shape), " belongs");
  }
  return *found;
}

void GgufFile::release(const StoredTensor& tensor) const {
  if (!mapping_) return;
  const auto start = reinterpret_cast<uintptr_t>(tensor.bytes.data());
  const uintptr_t skew = start % getpagesize();
  madvise(reinterpret_cast<void*>(start - skew), tensor.bytes.size() + skew, MADV_DONTNEED);
}

}  // namespace omni
