#include "executor/decode.h"

#include <algorithm>
#include <cmath>
#include <tuple>

namespace omni {
namespace {

// One pass of the decoder over the tokens of one or more items.
//
// The products take all rows at once, in any order. Two things decide the order. Only the rows at
// the end go through the last layer and the head, so the tokens whose results are wanted come
// last. And attention takes sequences together if they have one length and their rows take turns.
// So each item is cut into a body and a wanted tail, and such spans of one length form a group:
//
//   items    a0 a1 a2 A3 | b0 b1 b2 B3 | c0 C1 | D0         (capitals are wanted)
//   rows     c0 | a0 b0 a1 b1 a2 b2 | A3 B3 C1 D0           three groups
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
    int wanted;    // of its last tokens
    int last_row;  // of its last token, counted from the first wanted row
    int stride;    // between the rows of its wanted tokens
  };
  struct Span {
    bool is_tail;
    int length;
    Member* member;
    int first;  // among the item's tokens
  };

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
    const std::span<nn::RowGroup> groups = s_.host<nn::RowGroup>(spans.size());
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
    return groups.first(count);
  }

  void embed(const InputToken& token, std::span<float> row) const {
    if (!token.media) return decoder_.embed(token.key, row);
    std::ranges::copy(token.embedding(width_), row.begin());
  }

  void hand_out_logits(Tensor states) {
    std::span<int32_t> rows = s_.host<int32_t>(members_.size());
    size_t count = 0;
    for (const Member& member : members_) {
      if (member.item->logits) rows[count++] = member.last_row;
    }
    if (count == 0) return;
    const Tensor logits = decoder_.logits(
        s_, count == 1 ? states.slice_rows(rows[0], 1) : nn::gather(s_, states, rows.first(count)));
    s_.tap("decoder.logits", logits);

    // A GPU is waited for once, however many items there are.
    const std::vector<float> all = count > 1 ? s_.download(logits) : std::vector<float>();
    auto next = all.begin();
    for (const Member& member : members_) {
      std::vector<float>* own = member.item->logits;
      if (!own) continue;
      own->clear();
      if (count == 1) {
        s_.download_onto(*own, logits);
      } else {
        own->assign(next, next + logits.columns);
        next += logits.columns;
      }
      if (std::ranges::all_of(*own, [](float value) { return std::isfinite(value); })) continue;
      member.item->failure = std::make_exception_ptr(
          Error(Fault::kModel,
                "the decoder's logits are not finite, so some weights are damaged; download or "
                "convert the model again"));
    }
  }

  void hand_out_hidden(Tensor states) {
    const auto wants = [](const Member& member) { return member.item->hidden_tokens > 0; };
    if (std::ranges::none_of(members_, wants)) return;
    if (members_.size() == 1) return s_.download_onto(*members_[0].item->hidden, states);
    const std::vector<float> all = s_.download(states);
    for (const auto& [item, wanted, last_row, stride] : members_) {
      for (int back = item->hidden_tokens - 1; back >= 0; --back) {
        const auto row = all.begin() + (last_row - back * stride) * width_;
        item->hidden->insert(item->hidden->end(), row, row + width_);
      }
    }
  }

  const Decoder& decoder_;
  Stream& s_;
  const size_t width_;
  const std::span<Member> members_;
  int row_count_ = 0, wanted_count_ = 0;
};

void decode(const Model& model, Stream& s, std::span<Work* const> items) {
  RaggedPass(model.decoder(), s, items).run();
}

}  // namespace

void Decode::prepare(const Model& model) {
  if (logits) logits->reserve(model.decoder().vocabulary_size());
  if (hidden_tokens == 0) return;
  hidden->reserve(hidden->size() + hidden_tokens * model.decoder().stack.width());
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
  tokens = tokens.first(count);
}

}  // namespace omni
