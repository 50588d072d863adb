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

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void describe(const op::Linear& op, Record& record) {
  const int depth = op.weight->taps * op.weight->inputs;
  record.shape = join_text(op.y.rows, "x", depth, "x", op.y.columns);
  record.operations = 2.0 * op.y.size() * depth;
}

void describe(const op::Attend& op, Record& record) {
  record.shape = join_text(op.q.rows, "x", op.q.columns);
  for (int t = 0; t < op.q.rows; ++t) record.operations += 4.0 * op.rows[t].visible * op.q.columns;
}

void describe(const auto&, Record&) {}

}  // namespace

void start() { running = true; }

std::vector<Record> stop() {
  running = false;
  std::lock_guard lock(mutex);
  return std::exchange(records, {});
}

void time(const Op& op, FunctionRef<void()> run) {
  if (!running) return run();
  Record record = {.start = now()};
  run();
  record.seconds = now() - record.start;
  std::visit(
      [&](const auto& each) {
        record.op = each.kName;
        describe(each, record);
      },
      op);
  std::lock_guard lock(mutex);
  records.push_back(std::move(record));
}

}  // namespace omni::cpu::profiler
