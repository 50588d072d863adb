#include "cpu/profiler.h"

#include <atomic>
#include <chrono>
#include <mutex>
#include <utility>

#include "base/error.h"

namespace omni::cpu::profiler {
namespace {

std::atomic<bool> running = false;
std::mutex mutex;
std::vector<Record> records;
thread_local const char* current_stage = "";

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void describe(const Machine& machine, const op::Linear& op, Record& record) {
  const int depth = op.weight->taps * op.weight->inputs;
  record.shape = join_text(op.y.rows, "x", depth, "x", op.y.columns);
  record.operations = 2.0 * op.y.size() * depth;
  for (const PackedPart& part : *static_cast<const PackedParts*>(op.weight->packed.get())) {
    if (op.y.rows > 0) record.bytes += part.bytes();
    if (machine.precision == Precision::kExact) continue;
    record.bits = part.quantized || part.format == Dense::kSpans                  ? 8
                  : part.format == Dense::kPairs || part.format == Dense::kShorts ? 16
                                                                                  : 32;
  }
}

void describe(const Machine& machine, const op::Attend& op, Record& record) {
  record.shape = join_text(op.q.rows, "x", op.q.columns);
  for (int t = 0; t < op.q.rows; ++t) {
    record.operations += 4.0 * op.rows[t].visible * op.q.columns;
    if (t + op.sequences >= op.q.rows)
      record.bytes += op.layout.bytes(op.rows[t].visible) / op.layout.layers;
  }
  if (machine.precision == Precision::kFast) record.bits = 16;
}

void describe(const Machine&, const auto&, Record&) {}

}  // namespace

Label::Label(const char* stage) { current_stage = stage; }
Label::~Label() { current_stage = ""; }

const char* stage() { return current_stage; }

void start() { running = true; }

std::vector<Record> stop() {
  running = false;
  std::lock_guard lock(mutex);
  return std::exchange(records, {});
}

void time(const Machine* machine, const Op& op, FunctionRef<void()> run) {
  if (!running) return run();
  Record record = {.stage = current_stage, .start = now(), .bits = 32};
  run();
  record.seconds = now() - record.start;
  std::visit(
      [&](const auto& each) {
        record.op = each.kName;
        if (machine) describe(*machine, each, record);
      },
      op);
  std::lock_guard lock(mutex);
  records.push_back(std::move(record));
}

}  // namespace omni::cpu::profiler
