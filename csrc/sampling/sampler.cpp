#include "sampling/sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace omni {
namespace {

// The `count` likeliest tokens in order. Of equal ones, the lower id comes first.
Tokens likeliest(std::span<const float> logits, size_t count) {
  const auto precedes = [&](Token a, Token b) {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
  };
  // A heap with the least likely on top, which nearly every token fails to beat.
  Tokens best(count);
  std::iota(best.begin(), best.end(), 0);
  std::ranges::make_heap(best, precedes);
  float least = logits[best.front()];
  for (size_t token = count; token < logits.size(); ++token) {
    if (logits[token] <= least) continue;
    std::ranges::pop_heap(best, precedes);
    best.back() = token;
    std::ranges::push_heap(best, precedes);
    least = logits[best.front()];
  }
  std::ranges::sort(best, precedes);
  return best;
}

}  // namespace

std::vector<Candidate> candidates(std::span<const float> logits, const SamplingParams& params) {
  const size_t top_k = params.temperature == 0 ? 1 : params.top_k ? params.top_k : logits.size();
  const Tokens order = likeliest(logits, std::min(top_k, logits.size()));
  const float best = logits[order[0]];
  OMNI_CHECK(best > -INFINITY, "the sampling options forbid every token; loosen them");
  if (order.size() == 1) return {{order[0], 1}};

  const auto weight = [&](size_t rank) {
    return std::exp((double{logits[order[rank]]} - best) / params.temperature);
  };
  double total = 0, kept = 1;
  for (size_t rank = 0; rank < order.size(); ++rank) total += weight(rank);
  std::vector<Candidate> result = {{order[0], kept}};
  for (size_t rank = 1; rank < order.size() && kept <= params.top_p * total && weight(rank) > 0;
       ++rank) {
    result.push_back({order[rank], weight(rank)});
    kept += weight(rank);
  }
  for (Candidate& candidate : result) candidate.probability /= kept;
  return result;
}

Token Sampler::sample(std::span<const float> logits, Tokens& history, TextRandom& random) {
  processed_.assign(logits.begin(), logits.end());
  Draw draw = {processed_, history, random};
  for (const LogitsProcessor& process : processors_) {
    process(draw);
    if (draw.decided) return *draw.decided;
  }
  const std::vector<Candidate> choices = candidates(processed_, params_);
  double left = random.next();
  const auto chosen = std::find_if(choices.begin(), choices.end() - 1, [&](const Candidate& each) {
    return (left -= each.probability) < 0;
  });
  return history.emplace_back(chosen->token);
}

}  // namespace omni
