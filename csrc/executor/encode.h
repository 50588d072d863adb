// The work of the vision and audio towers.
#pragma once

#include "executor/work.h"
#include "prompt/input_token.h"

namespace omni {

// Gives `media` its embeddings.
class Encode : public Work {
 public:
  explicit Encode(Media& media);
  void prepare(const Model& model) override;
  void run(const Model& model, Stream& s) override;

 private:
  Media& media_;
  std::vector<Picture> views_;
  std::vector<float> embeddings_;
};

}  // namespace omni
