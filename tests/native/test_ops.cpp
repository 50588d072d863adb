// The op suite on each instruction set that this CPU runs, or with an argument on the best. Then
// what only the CPU's kernels promise. A CPU without AVX-512 or AMX tests those by emulation.
#include <cstring>

#include "cpu/backend.h"
#include "cpu/kernels.h"
#include "gguf/quantize.h"
#include "op_suite.h"

namespace omni::cpu {
extern const Kernels kEmulatedAvx512, kEmulatedAmx;
}

namespace omni::testing {
namespace {

constexpr int kInputs = 512;

// Types of weight, each with a tolerance, that between them reach every product of integers.
std::vector<std::pair<DType, Tolerance>> narrow_products() {
  std::vector<std::pair<DType, Tolerance>> kinds = {{DType::kF32, Tolerance::kSixteenBits},
                                                    {DType::kF32, Tolerance::kEightBits},
                                                    {DType::kF32, Tolerance::kCoarseEightBits}};
  for (const DTypeTraits& type : kDTypes) {
    if (type.block_values > 1) kinds.emplace_back(type.dtype, Tolerance::kSixteenBits);
  }
  return kinds;
}

// Rows of one length whose codes are as large as codes can be: level but for a few zeros, in runs
// of one sign, or a single spike, which a Hadamard transform makes level.
std::vector<float> extreme_rows() {
  std::vector<float> rows;
  for (const float sign : {1.0f, -1.0f}) {
    for (const int run : {1, 2, 4, 16, kInputs}) {
      for (int i = 0; i < kInputs; ++i)
        rows.push_back(i % 32 == 7 ? 0 : i / run % 2 ? -sign : sign);
    }
    for (const int spike : {0, 133}) {
      for (int i = 0; i < kInputs; ++i) rows.push_back(i == spike ? 22 * sign : 0);
    }
  }
  return rows;
}

// Narrow sums are largest when a row of activations equals a row of weights.
void sums_do_not_overflow(Backend& backend) {
  const std::vector<float> values = extreme_rows();
  const int rows = values.size() / kInputs;
  for (const auto& [dtype, tolerance] : narrow_products()) {
    std::vector<std::byte> stored(byte_size(dtype, values.size()));
    quantize(dtype, values, stored.data());
    const MatrixSource source = {{{dtype, stored.data(), rows}}, kInputs, 1, tolerance};
    const double error = error_against_reference(backend, [&](Rig& rig) {
      Stream& stream = rig.stream();
      const Matrix weight = stream.pack(source, stream.scratch());
      const Tensor x = {rig.place(values), rows, kInputs, kInputs};
      stream.run(op::Linear{rig.tensor(rows, rows), x, &weight});
    });
    check(error <= kByteError, "extreme ", traits(dtype).name, " product on ",
          backend.description(), ": error ", error);
  }
}

// Batches and drafts rely on this.
void rows_ignore_their_neighbours(Backend& backend) {
  constexpr int kRows = 111, kOutputs = 70;
  for (const auto& [dtype, tolerance] : narrow_products()) {
    Rig rig(backend);
    const Matrix* weight = rig.matrix({{dtype, kOutputs}}, kInputs, 1, tolerance);
    const Tensor x = rig.tensor(kRows, kInputs), whole = rig.tensor(kRows, kOutputs);
    rig.stream().run(op::Linear{whole, x, weight});
    for (int rows = 1; rows <= 12; ++rows) {
      const Tensor part = rig.tensor(rows, kOutputs);
      const int first = kRows - rows;
      rig.stream().run(op::Linear{part, {x.row(first), rows, kInputs, kInputs}, weight});
      check(std::memcmp(part.data, whole.row(first), part.size() * sizeof(float)) == 0, rows,
            " rows of a ", traits(dtype).name, " product differ on ", backend.description());
    }
  }
}

void check_kernels(const cpu::Options& options) {
  const auto backend = cpu::make_backend(options);
  OpSuite(*backend, options.precision).run();
  sums_do_not_overflow(*backend);
  rows_ignore_their_neighbours(*backend);
}

}  // namespace
}  // namespace omni::testing

int main(int argument_count, char**) {
  using namespace omni;
  const std::vector<std::string_view> isas = cpu::available_isas();
  for (const std::string_view isa : isas) {
    for (const Precision precision : {Precision::kExact, Precision::kFast})
      testing::check_kernels({precision, 3, std::string(isa)});
    std::cout << "ran " << isa << std::endl;
    if (argument_count > 1) return testing::finish();
  }
  for (const cpu::Kernels* kernels : {&cpu::kEmulatedAvx512, &cpu::kEmulatedAmx}) {
    const std::string_view name = kernels->name;
    if (std::ranges::count(isas, name.substr(name.find(' ') + 1))) continue;
    testing::check_kernels({.threads = 2, .kernels = kernels});
    std::cout << "ran " << name << std::endl;
  }
  return testing::finish();
}
