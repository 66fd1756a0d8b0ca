// A matrix product, shared between threads a panel at a time.
#pragma once

#include <memory>
#include <vector>

#include "kernels.h"
#include "matrix.h"
#include "step.h"

namespace mlxcel {

// Matrices that read the same input, each in its own format. Their outputs lie side by side or,
// when gated, are combined as activation(first) * second.
struct Linear {
  std::vector<std::shared_ptr<Matrix>> parts;
  Activation activation;
  bool gated;

  // `add` may have null data.
  void run(const Team& team, const Kernels& kernels, Scratch<InputChunk>& scratch, Rows x, Rows add,
           Rows out) const;
};

}  // namespace mlxcel
