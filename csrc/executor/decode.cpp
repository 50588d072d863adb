#include "executor/decode.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "loader/memory_plan.h"

namespace omni {
namespace {

// The number of values before the first that is not finite.
int64_t finite_count(std::span<const float> values) {
  return std::ranges::find_if(values, [](float x) { return !std::isfinite(x); }) - values.begin();
}

// Brings a result's rows to the host. One item's go straight to where they belong. For several
// items, a GPU is waited for only once.
class ResultRows {
 public:
  ResultRows(Stream& s, Tensor result, int items)
      : s_(s), result_(result), all_(items > 1 ? s.download(result) : std::vector<float>()) {}

  // Only the rows of a shared pass have a stride.
  void append(std::vector<float>& values, int first, int count, int stride = 1) const {
    if (all_.empty()) return s_.download_onto(values, result_.slice_rows(first, count));
    for (int64_t index = 0; index < count; ++index) {
      const auto row = all_.begin() + (first + index * stride) * result_.columns;
      values.insert(values.end(), row, row + result_.columns);
    }
  }

 private:
  Stream& s_;
  const Tensor result_;
  const std::vector<float> all_;
};

// One pass of the decoder over the tokens of one or more items.
//
// The products take all rows at once, in any order. Two things decide the order. Only the rows at
// the end go through the last layer and the head, so the tokens whose results are wanted come
// last. And attention takes sequences together if they have one length and their rows take turns.
// So each item is cut into a body and a wanted tail, and such spans of one length form a group:
//
//   items    a0 a1 a2 A3 | b0 b1 b2 B3 | c0 C1 | D0         (capitals are wanted)
//   rows     c0 | a0 b0 a1 b1 a2 b2 | A3 B3 C1 D0           three groups
//
// Drafted tokens come after all of those, in a group where each counts as a sequence of its own.
// A backend chooses its attention kernel by the length of a sequence, and so a drafted token gets
// the very arithmetic of a decoded one, and changes nothing for the tokens before it.
class RaggedPass {
 public:
  RaggedPass(const Decoder& decoder, Stream& s, std::span<Work* const> items)
      : decoder_(decoder),
        s_(s),
        width_(decoder.stack.width()),
        members_(s.host<Member>(items.size())) {
    for (size_t index = 0; index < items.size(); ++index) {
      Decode& item = static_cast<Decode&>(*items[index]);
      members_[index] = {&item, std::max(item.hidden_tokens, item.logits ? 1 : 0)};
      row_count_ += item.size();
      wanted_count_ += members_[index].wanted;
    }
    fit_drafts();
  }

  void run() {
    const std::span<float> inputs = s_.host<float>(row_count_ * width_);
    const std::span<CacheRow> table = s_.host<CacheRow>(row_count_);
    const std::span<const nn::RowGroup> groups = lay_out(inputs, table);
    const Tensor x = s_.upload_rows(inputs, width_);
    s_.tap("decoder.input", x);
    const Tensor states =
        decoder_.stack.forward(s_, x, s_.upload(table).data(), wanted_count_, groups);
    hand_out_logits(states);
    hand_out_hidden(states);
  }

 private:
  struct Member {
    Decode* item;
    int wanted;     // of its last tokens
    int last_row;   // of its last token, counted from the first wanted row
    int stride;     // between the rows of its wanted tokens
    int drafted;    // tokens
    int draft_row;  // of the first of those, counted as `last_row` is
  };
  struct Span {
    bool is_tail;
    int length;
    Member* member;
    int first;  // among the item's tokens
  };

  // Drafts share equally what room is left. A pass of several items has no arithmetic to spare.
  void fit_drafts() {
    const int room = std::clamp(kMaxPassTokens - row_count_, 0, kMaxDraftTokens);
    for (Member& member : members_) {
      Decode& item = *member.item;
      item.draft.shorten(std::max(0, item.cache.capacity - item.first - item.size()));
      item.draft.shorten(room / members_.size());
      if (members_.size() > 1) item.draft.shorten(item.draft.sure_count);
      member.drafted = item.draft.tokens.size();
      member.draft_row = wanted_count_ + draft_count_;
      draft_count_ += member.drafted;
    }
    row_count_ += draft_count_;
    wanted_count_ += draft_count_;
  }

  std::span<Span> cut_spans() {
    // Items that are all alike need no cut: when they take turns, their tails come last anyway.
    const bool is_even = std::ranges::all_of(members_, [&](const Member& each) {
      return each.item->size() == members_[0].item->size() && each.wanted == members_[0].wanted;
    });
    const std::span<Span> spans = s_.host<Span>(2 * members_.size());
    size_t count = 0;
    for (Member& member : members_) {
      const int size = member.item->size(), body = is_even ? 0 : size - member.wanted;
      if (body > 0) spans[count++] = {false, body, &member, 0};
      if (body < size) spans[count++] = {true, size - body, &member, body};
    }
    std::ranges::sort(spans.first(count), {}, [](const Span& span) {
      return std::tuple(span.is_tail, span.length, span.member);
    });
    return spans.first(count);
  }

  std::span<const nn::RowGroup> lay_out(std::span<float> inputs, std::span<CacheRow> table) {
    const std::span<const Span> spans = cut_spans();
    const std::span<nn::RowGroup> groups = s_.host<nn::RowGroup>(spans.size() + 1);
    size_t count = 0;
    int row = 0;
    for (auto group = spans.begin(); group != spans.end();) {
      const auto end = std::find_if(group, spans.end(), [&](const Span& span) {
        return span.is_tail != group->is_tail || span.length != group->length;
      });
      const int sequences = end - group;
      groups[count++] = {sequences * group->length, sequences};
      for (int step = 0; step < group->length; ++step) {
        for (auto span = group; span != end; ++span, ++row) {
          const Decode& item = *span->member->item;
          const int index = span->first + step;
          table[row] = item.cache.causal_rows(s_, item.first + index, 1).front();
          embed(item.tokens[index], inputs.subspan(row * width_, width_));
          span->member->last_row = row - (row_count_ - wanted_count_);
          span->member->stride = sequences;
        }
      }
      group = end;
    }

    if (draft_count_ > 0) groups[count++] = {draft_count_, draft_count_};
    for (const Member& member : members_) {
      const Decode& item = *member.item;
      for (int index = 0; index < member.drafted; ++index, ++row) {
        table[row] = item.cache.causal_rows(s_, item.first + item.size() + index, 1).front();
        decoder_.embed(item.draft.tokens[index], inputs.subspan(row * width_, width_));
      }
    }
    return groups.first(count);
  }

  void embed(const InputToken& token, std::span<float> row) const {
    if (!token.media) return decoder_.embed(token.key, row);
    std::ranges::copy(token.embedding(width_), row.begin());
  }

  void hand_out_logits(Tensor states) {
    const std::span<int32_t> rows = s_.host<int32_t>(members_.size() + draft_count_);
    size_t count = 0;
    for (const Member& member : members_) {
      if (!member.item->logits) continue;
      rows[count++] = member.last_row;
      for (int index = 0; index < member.drafted; ++index) rows[count++] = member.draft_row + index;
    }
    if (count == 0) return;
    const Tensor logits =
        decoder_.logits(s_, members_.size() == 1 ? states.slice_rows(rows[0], count)
                                                 : nn::gather(s_, states, rows.first(count)));
    s_.tap("decoder.logits", logits);

    const ResultRows reader(s_, logits, members_.size());
    int row = 0;
    for (const Member& member : members_) {
      Decode& item = *member.item;
      if (!item.logits) continue;
      item.logits->clear();
      reader.append(*item.logits, row, 1);
      if (finite_count(*item.logits) < logits.columns) {
        item.failure = std::make_exception_ptr(
            Error(Fault::kModel,
                  "the decoder's logits are not finite, so some weights are damaged; download or "
                  "convert the model again"));
      }
      if (member.drafted > 0) {
        reader.append(item.draft_results->logits, row + 1, member.drafted);
        // A token that is never chosen must not fail the reply. If it is, its own pass will.
        item.draft.shorten(finite_count(item.draft_results->logits) / logits.columns);
      }
      row += 1 + member.drafted;
    }
  }

  void hand_out_hidden(Tensor states) {
    const auto wants = [](const Member& member) { return member.item->hidden_tokens > 0; };
    if (draft_count_ == 0 && std::ranges::none_of(members_, wants)) return;
    const ResultRows reader(s_, states, members_.size());
    for (const Member& member : members_) {
      const Decode& item = *member.item;
      if (const int count = item.hidden_tokens; count > 0) {
        reader.append(*item.hidden, member.last_row - (count - 1) * member.stride, count,
                      member.stride);
      }
      if (member.drafted > 0)
        reader.append(item.draft_results->hidden, member.draft_row, member.drafted);
    }
  }

  const Decoder& decoder_;
  Stream& s_;
  const size_t width_;
  const std::span<Member> members_;
  int row_count_ = 0, wanted_count_ = 0;  // both with the drafted rows
  int draft_count_ = 0;
};

void decode(const Model& model, Stream& s, std::span<Work* const> items) {
  RaggedPass(model.decoder(), s, items).run();
}

}  // namespace

void Decode::prepare(const Model& model) {
  const size_t vocabulary = model.decoder().vocabulary_size(),
               width = model.decoder().stack.width();
  if (logits) logits->reserve(vocabulary);
  if (hidden_tokens > 0) hidden->reserve(hidden->size() + hidden_tokens * width);
  if (draft.tokens.empty()) return;
  draft.shorten(kMaxDraftTokens);
  draft_results->hidden.clear();
  draft_results->hidden.reserve(draft.tokens.size() * width);
  draft_results->logits.clear();
  draft_results->logits.reserve(draft.tokens.size() * vocabulary);
}

void Decode::run(const Model& model, Stream& s) {
  Work* const self = this;
  decode(model, s, {&self, 1});
}

// An item that would overflow its cache runs alone, so that it fails alone.
BatchKey Decode::batch_key() const { return {first + size() <= cache.capacity ? decode : nullptr}; }

void Decode::shorten(int count) {
  if (count >= size()) return;
  hidden_tokens = std::max(0, hidden_tokens - (size() - count));
  logits = nullptr;
  draft = {};
  tokens = tokens.first(count);
}

}  // namespace omni
