#include "session/shared_pass.h"

#include <algorithm>

namespace omni {
namespace {

void decode_together(const Decoder& decoder, Stream& s, std::span<SharedPass::Member> members) {
  const auto step = [&](size_t member) -> Decode& {
    return static_cast<Decode&>(members[member].work);
  };
  int longest = 0, wanted_back = 0;
  for (size_t member = 0; member < members.size(); ++member) {
    longest = std::max<int>(longest, step(member).rows.size());
    wanted_back = std::max({wanted_back, step(member).hidden_rows, step(member).logits ? 1 : 0});
  }

  // Rows go by their distance from their step's end. So the wanted ones come last, and steps of
  // equal length are interleaved, as attention takes them.
  struct Place {
    size_t member;
    int back;
  };
  const size_t width = decoder.stack.width();
  std::vector<Place> wanted;
  std::vector<CacheRow> table;
  std::vector<float> inputs;
  for (int back = longest; back > 0; --back) {
    for (size_t member = 0; member < members.size(); ++member) {
      const Decode& each = step(member);
      const int index = std::ssize(each.rows) - back;
      if (index < 0) continue;
      table.push_back(each.cache.causal_rows(s, each.first + index, 1).front());
      inputs.resize(inputs.size() + width);
      each.rows[index].embed(decoder, std::span(inputs).last(width));
      if (back <= wanted_back) wanted.push_back({member, back});
    }
  }
  const bool is_even = table.size() == members.size() * longest;
  const Tensor states =
      decoder.stack.forward(s, s.upload_rows(inputs, width), s.upload(table).data(), wanted.size(),
                            is_even ? members.size() : table.size());
  if (wanted.empty()) return;

  const auto any = [&](auto field) {
    return std::ranges::any_of(wanted, [&](Place place) { return step(place.member).*field; });
  };
  std::vector<float> logits, hidden;
  if (any(&Decode::logits))
    logits = s.download(decoder.logits(s, states.last_rows(members.size())));
  if (any(&Decode::hidden_rows)) hidden = s.download(states);
  for (size_t row = 0; row < wanted.size(); ++row) {
    Decode& each = step(wanted[row].member);
    if (wanted[row].back > each.hidden_rows) continue;
    const auto values = std::span(hidden).subspan(row * width, width);
    each.hidden->insert(each.hidden->end(), values.begin(), values.end());
  }
  const size_t count = logits.size() / members.size();
  for (size_t member = 0; member < members.size(); ++member) {
    if (!step(member).logits) continue;
    const auto values = std::span(logits).subspan(member * count, count);
    step(member).logits->assign(values.begin(), values.end());
    try {
      step(member).check_logits();
    } catch (const Error&) {
      members[member].failure = std::current_exception();
    }
  }
}

void draw_together(const SpeechDecoder& tts, Stream& s, std::span<SharedPass::Member> members) {
  std::vector<SpeechDecoder::State*> states;
  std::vector<int> counts;
  for (const SharedPass::Member& member : members) {
    const auto& draw = static_cast<DrawSpeech&>(member.work);
    states.push_back(&draw.state);
    counts.push_back(draw.count);
  }
  tts.draw_together(s, states, counts);
  for (const SharedPass::Member& member : members) {
    auto& draw = static_cast<DrawSpeech&>(member.work);
    const SpeechDraws& draws = draw.state.progress.draws;
    draw.tokens.assign(draws.tokens, draws.tokens + draws.count);
  }
}

}  // namespace

// A step that would overflow its cache runs alone, so that it fails alone.
int shared_rows(const Work& work) {
  if (const auto* step = dynamic_cast<const Decode*>(&work))
    return step->first + std::ssize(step->rows) <= step->cache.capacity ? step->rows.size() : 0;
  const auto* draw = dynamic_cast<const DrawSpeech*>(&work);
  return draw && !draw->started &&
         draw->state.progress.length + draw->count < draw->state.cache.capacity;
}

bool can_share(const Work& one, const Work& other) {
  const int rows = shared_rows(one), other_rows = shared_rows(other);
  return rows > 0 && other_rows > 0 && typeid(one) == typeid(other) &&
         (rows == other_rows || std::max(rows, other_rows) <= kFewRows);
}

void SharedPass::run(const Networks& networks, Stream& s) {
  if (stage == Stage::kTts) {
    draw_together(*networks.tts, s, members);
  } else {
    decode_together(*networks.decoder, s, members);
  }
}

}  // namespace omni
