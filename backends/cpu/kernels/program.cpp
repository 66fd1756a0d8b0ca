#include "program.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "dispatch.h"

namespace mlxcel {
namespace {

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

bool all_below(const int32_t* values, int count, int limit) {
  return std::all_of(values, values + count, [=](int32_t x) { return x >= 0 && x < limit; });
}

}  // namespace

Program::Program(const std::string& instruction_set, int threads)
    : kernels_(kernels_for(instruction_set)), threads_(threads) {}

void Program::record(View out, Operation operation) {
  buffers_.resize(std::max<size_t>(buffers_.size(), out.buffer + 1));
  size_t& widest = out.per_output ? buffers_[out.buffer].per_output : buffers_[out.buffer].per_token;
  widest = std::max<size_t>(widest, out.stride);
  operations_.push_back(std::move(operation));
}

Rows Program::rows(View view, const Step& step) const {
  return {buffers_[view.buffer].data + view.start,
          view.per_output ? step.output_count : step.token_count, view.width, size_t(view.stride)};
}

void Program::embed(std::shared_ptr<Matrix> table, View out) {
  record(out, [=](const Team& team, const Step& step) {
    require(all_below(step.tokens, step.token_count, table->rows), "a token is outside the table");
    const Rows to = rows(out, step);
    team.each_row(to.count, [&](int t) {
      const int row = step.tokens[t];
      kernels_.formats[int(table->format)].read_row(table->panel(row / kPanelRows), table->columns,
                                                    table->group, row % kPanelRows, to[t]);
    });
  });
}

void Program::given(View out) {
  record(out, [=](const Team&, const Step& step) {
    require(step.embeddings && step.embedding_width == out.width,
            "the step has no embeddings of this width");
    std::copy_n(step.embeddings, size_t(step.token_count) * out.width, rows(out, step).data);
  });
}

void Program::linear(Linear linear, View x, const View* add, View out) {
  const bool adds = add != nullptr;
  const View added = adds ? *add : View{};
  record(out, [=](const Team& team, const Step& step) {
    linear.run(team, kernels_, chunks_, rows(x, step), adds ? rows(added, step) : Rows{},
               rows(out, step));
  });
}

void Program::rms_norm(std::vector<float> weight, float eps, View x, View out) {
  record(out, [=](const Team& team, const Step& step) {
    const Rows from = rows(x, step), to = rows(out, step);
    const int width = int(weight.size());
    team.each_row(to.count, [&](int t) {
      for (int c = 0; c < to.width; c += width) {
        kernels_.rms_norm(from[t] + c, weight.data(), width, eps, to[t] + c);
      }
    });
  });
}

// The first rope with these frequencies also records the operation that fills their table.
size_t Program::angles_for(std::vector<float> frequencies, float scale) {
  size_t index = 0;
  for (; index < angles_.size(); ++index) {
    if (angles_[index].frequencies == frequencies && angles_[index].scale == scale) return index;
  }
  angles_.push_back({frequencies, scale, {}});
  operations_.push_back([=](const Team& team, const Step& step) {
    const size_t half = frequencies.size();
    float* table = angles_[index].table.fit(step.token_count * 2 * half);
    team.each_row(step.token_count, [&](int t) {
      for (size_t i = 0; i < half; ++i) {
        const float angle = float(step.positions[t]) * frequencies[i];
        table[2 * t * half + i] = std::cos(angle) * scale;
        table[(2 * t + 1) * half + i] = std::sin(angle) * scale;
      }
    });
  });
  return index;
}

void Program::rope(std::vector<float> frequencies, float scale, View x, View out) {
  const int half = int(frequencies.size());
  const size_t index = angles_for(std::move(frequencies), scale);
  record(out, [=](const Team& team, const Step& step) {
    const Rows from = rows(x, step), to = rows(out, step);
    team.each_row(to.count, [&](int t) {
      const float* cos = angles_[index].table.data() + size_t(t) * 2 * half;
      for (int c = 0; c < to.width; c += 2 * half) {
        kernels_.rotate(from[t] + c, cos, cos + half, half, to[t] + c);
      }
    });
  });
}

void Program::attend(std::shared_ptr<KvCache> cache, float scale, View q, View k, View v, View out) {
  record(out, [=](const Team& team, const Step& step) {
    mlxcel::attend(team, kernels_, attention_, step, *cache, scale, rows(q, step), rows(k, step),
                   rows(v, step), rows(out, step));
  });
}

void Program::take(View x, View out) {
  record(out, [=](const Team& team, const Step& step) {
    const Rows from = rows(x, step), to = rows(out, step);
    team.each_row(to.count, [&](int i) { std::copy_n(from[step.outputs[i]], to.width, to[i]); });
  });
}

void Program::run(const Step& step, float* result, size_t result_size) {
  const int32_t* last = step.offsets + step.sequence_count;
  require(step.offsets[0] == 0 && *last == step.token_count && std::is_sorted(step.offsets, last + 1),
          "the offsets do not divide the tokens");
  require(all_below(step.outputs, step.output_count, step.token_count), "an output is not a token");

  const Team team(threads_);  // also keeps a second caller away from the buffers
  for (size_t i = 0; i < buffers_.size(); ++i) {
    Buffer& buffer = buffers_[i];
    const size_t size =
        std::max(buffer.per_token * step.token_count, buffer.per_output * step.output_count);
    require(i > 0 || size == result_size, "the result has the wrong size");
    buffer.data = i == 0 ? result : buffer.memory.fit(size);
  }
  for (const Operation& operation : operations_) operation(team, step);
}

}  // namespace mlxcel
