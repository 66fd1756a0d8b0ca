// A forward pass, recorded once as a list of operations and replayed for each step.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "attention.h"
#include "linear.h"

namespace mlxcel {

// Some columns of one of the program's buffers. The recorder, in Python, plans the buffers and
// checks that the operations' shapes agree.
struct View {
  int buffer;
  int stride;  // the width of the whole tensor
  int start, width;
  bool per_output;  // one row per output of the step, not one per token
};

class Program {
 public:
  Program(const std::string& instruction_set, int threads);

  void embed(std::shared_ptr<Matrix> table, View out);
  void given(View out);
  void linear(Linear linear, View x, const View* add, View out);
  void rms_norm(std::vector<float> weight, float eps, View x, View out);
  void rope(std::vector<float> frequencies, float scale, View x, View out);
  void attend(std::shared_ptr<KvCache> cache, float scale, View q, View k, View v, View out);
  void take(View x, View out);

  // Buffer 0 is `result`, which the caller owns.
  void run(const Step& step, float* result, size_t result_size);

 private:
  struct Buffer {
    size_t per_token = 0, per_output = 0;  // the widest tensor of each kind that it holds
    Scratch<float> memory;
    float* data = nullptr;
  };

  // The cosines and sines of a step's positions, shared by all layers that rotate alike.
  struct Angles {
    std::vector<float> frequencies;
    float scale;
    Scratch<float> table;  // [token][cos, sin][frequency]
  };

  using Operation = std::function<void(const Team&, const Step&)>;

  void record(View out, Operation operation);
  Rows rows(View view, const Step& step) const;
  size_t angles_for(std::vector<float> frequencies, float scale);

  const Kernels& kernels_;
  const int threads_;
  std::vector<Operation> operations_;
  std::vector<Buffer> buffers_;
  std::vector<Angles> angles_;
  Scratch<InputChunk> chunks_;
  AttentionScratch attention_;
};

}  // namespace mlxcel
