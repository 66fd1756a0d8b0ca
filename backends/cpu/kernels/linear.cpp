#include "linear.h"

#include <algorithm>

namespace mlxcel {
namespace {

// Tokens that pass over a panel together: enough to repay unpacking it, few enough that their
// inputs stay in the L2 cache. A multiple of the float kernels' tile of 6.
constexpr int kTileTokens = 66;

}  // namespace

void Linear::run(const Team& team, const Kernels& kernels, Scratch<InputChunk>& scratch, Rows x,
                 Rows add, Rows out) const {
  const int tiles = int(divide_up(x.count, kTileTokens));
  const auto tokens_from = [&](int first) { return std::min(kTileTokens, x.count - first); };
  const size_t chunks_per_token = x.width / kChunk;

  InputChunk* chunks = nullptr;  // for each tile, [chunk][token]
  if (std::any_of(parts.begin(), parts.end(),
                  [](const auto& part) { return layout_of(part->format).quantized(); })) {
    chunks = scratch.fit(x.count * chunks_per_token);
    team.each_row(x.count, [&](int token) {
      const int first = token - token % kTileTokens;
      kernels.quantize(x[token], x.width, chunks + first * chunks_per_token + (token - first),
                       tokens_from(first));
    });
  }

  int panels = 0;
  for (const auto& part : parts) panels += part->panels();
  if (gated) panels /= 2;

  team.each(tiles * panels, [&](int item, int) {
    const int first = item / panels * kTileTokens, tokens = tokens_from(first);
    int panel = item % panels, part = 0, column = 0;
    for (; panel >= parts[part]->panels(); ++part) {
      panel -= parts[part]->panels();
      column += parts[part]->rows;
    }
    column += panel * kPanelRows;

    alignas(64) float product[kTileTokens * kPanelRows], up[kTileTokens * kPanelRows];
    const auto multiply = [&](const Matrix& matrix, float* sums) {
      kernels.formats[int(matrix.format)].multiply(
          {matrix.panel(panel), matrix.columns, matrix.group, tokens, x[first], x.stride,
           chunks ? chunks + first * chunks_per_token : nullptr, sums});
    };
    const Matrix& matrix = *parts[part];
    multiply(matrix, product);
    if (gated) multiply(*parts[1], up);
    kernels.finish({tokens, std::min(kPanelRows, matrix.rows - panel * kPanelRows), activation,
                    product, matrix.bias(panel), gated ? up : nullptr,
                    gated ? parts[1]->bias(panel) : nullptr,
                    add.data ? add[first] + column : nullptr, add.stride, out[first] + column,
                    out.stride});
  });
}

}  // namespace mlxcel
