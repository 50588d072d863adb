// The op suite on each instruction set that this CPU runs, or with an argument on the best.
#include "cpu/backend.h"
#include "cpu/kernels.h"
#include "op_suite.h"

int main(int argument_count, char**) {
  using namespace omni;
  for (const std::string_view isa : cpu::available_isas()) {
    for (const Precision precision : {Precision::kExact, Precision::kFast}) {
      const auto backend = cpu::make_backend({precision, 3, std::string(isa)});
      testing::OpSuite(*backend, precision).run();
    }
    std::cout << "ran " << isa << std::endl;
    if (argument_count > 1) break;
  }
  return testing::finish();
}
