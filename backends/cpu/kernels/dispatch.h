// Chooses a kernel table for the processor that we are running on.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace mlxcel {

std::vector<std::string> instruction_sets();  // those that run here, best first
const Kernels& kernels_for(const std::string& instruction_set);

}  // namespace mlxcel
