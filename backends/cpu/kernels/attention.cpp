// Keys are attended in fixed segments, whose partial results are merged in order. The same sums
// are made whether one thread walks the segments or several share them, and however the prompt
// was chunked, so the result is the same to the bit.
#include "attention.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

namespace mlxcel {

KvCache::KvCache(int pages, int heads, int head_dim)
    : pages(pages), heads(heads), head_dim(head_dim), padded_dim(round_up(head_dim, kPanelRows)) {
  if (pages < 1 || heads < 1 || head_dim < 1 || head_dim > kMaxHeadDim) {
    throw std::invalid_argument("bad shape for a KV cache");
  }
  bytes_ = reserve(size_t(2) * heads * pages * kPageTokens * padded_dim * sizeof(uint16_t));
}

namespace {

// A tile's result over some of its keys; kernels.h describes the fields.
struct Partial {
  float *out, *peak, *mass;

  static size_t floats(int queries, int padded_dim) {
    return round_up(queries * (padded_dim + 2), 16);
  }
  Partial(float* at, int queries, int padded_dim)
      : out(at), peak(at + queries * padded_dim), mass(peak + queries) {}
};

struct Attention {
  const Kernels& kernels;
  const Step& step;
  const KvCache& cache;
  float scale;
  Rows q, k, v, out;
  int sharing = q.width / k.width;  // query heads per KV head

  int page_of(int sequence, int position) const {
    return step.pages[size_t(sequence) * step.table_width + position / kPageTokens];
  }

  // The number of keys that a tile's query sees, its own included.
  int seen_by(const QueryTile& tile, int query) const {
    return step.cached[tile.sequence] + (tile.first + query) / sharing + 1;
  }

  float* head_in(Rows rows, const QueryTile& tile, int query) const {
    const int index = tile.first + query, head = tile.kv_head * sharing + index % sharing;
    return rows[step.offsets[tile.sequence] + index / sharing] + head * cache.head_dim;
  }

  void remember(int token) const {
    const int32_t* ends = step.offsets + 1;
    const int sequence = int(std::upper_bound(ends, ends + step.sequence_count, token) - ends);
    const int position = step.cached[sequence] + token - step.offsets[sequence];
    const int page = page_of(sequence, position), slot = position % kPageTokens;
    uint16_t halves[kMaxHeadDim];
    std::fill(halves + cache.head_dim, halves + cache.padded_dim, 0);
    for (int head = 0; head < cache.heads; ++head) {
      kernels.to_halves(k[token] + head * cache.head_dim, cache.head_dim, halves);
      uint16_t* keys = cache.keys(head, page) + slot;
      for (int d = 0; d < cache.head_dim; ++d) keys[d * kPageTokens] = halves[d];

      kernels.to_halves(v[token] + head * cache.head_dim, cache.head_dim, halves);
      uint16_t* values = cache.values(head, page) + slot * kPanelRows;
      for (int d = 0; d < cache.padded_dim; d += kPanelRows) {
        std::memcpy(values + d * kPageTokens, halves + d, kPanelRows * sizeof(uint16_t));
      }
    }
  }

  // Returns the number of segments in all.
  int cut_into(std::vector<QueryTile>& tiles) const {
    tiles.clear();
    int segments = 0;
    for (int head = 0; head < cache.heads; ++head) {
      for (int sequence = 0; sequence < step.sequence_count; ++sequence) {
        const int queries = (step.offsets[sequence + 1] - step.offsets[sequence]) * sharing;
        for (int first = 0; first < queries; first += kMaxQueries) {
          QueryTile tile{sequence, head, first, std::min(kMaxQueries, queries - first), 0, segments};
          tile.segments = int(divide_up(seen_by(tile, tile.count - 1), kSegmentTokens));
          segments += tile.segments;
          tiles.push_back(tile);
        }
      }
    }
    return segments;
  }

  void gather_queries(const QueryTile& tile, float* queries) const {
    for (int i = 0; i < tile.count; ++i, queries += cache.head_dim) {
      std::transform(head_in(q, tile, i), head_in(q, tile, i) + cache.head_dim, queries,
                     [factor = scale](float x) { return x * factor; });
    }
  }

  void attend_segment(const QueryTile& tile, const float* queries, int segment, Partial to) const {
    const int start = segment * kSegmentTokens;
    int visible[kMaxQueries];
    for (int i = 0; i < tile.count; ++i) {
      visible[i] = std::clamp(seen_by(tile, i) - start, 0, kSegmentTokens);
    }
    const uint16_t *keys[kSegmentTokens / kPageTokens], *values[kSegmentTokens / kPageTokens];
    for (int p = 0; p * kPageTokens < visible[tile.count - 1]; ++p) {
      const int page = page_of(tile.sequence, start + p * kPageTokens);
      keys[p] = cache.keys(tile.kv_head, page), values[p] = cache.values(tile.kv_head, page);
    }
    kernels.attend(
        {queries, tile.count, cache.head_dim, visible, keys, values, to.out, to.peak, to.mass});
  }

  // Brings both to the higher of their peaks, and adds them.
  void merge(const QueryTile& tile, int segment, Partial next, Partial total) const {
    for (int i = 0; i < tile.count; ++i) {
      if (seen_by(tile, i) <= segment * kSegmentTokens) continue;
      const bool rises = next.peak[i] > total.peak[i];
      const float gap = std::abs(next.peak[i] - total.peak[i]);
      const float faded = gap > 64 ? 0 : std::exp(-gap);
      const float keep = rises ? faded : 1, take = rises ? 1 : faded;
      float* sums = total.out + i * cache.padded_dim;
      const float* more = next.out + i * cache.padded_dim;
      for (int d = 0; d < cache.head_dim; ++d) sums[d] = sums[d] * keep + more[d] * take;
      total.mass[i] = total.mass[i] * keep + next.mass[i] * take;
      if (rises) total.peak[i] = next.peak[i];
    }
  }

  void normalize(const QueryTile& tile, Partial total) const {
    for (int i = 0; i < tile.count; ++i) {
      const float* sums = total.out + i * cache.padded_dim;
      std::transform(sums, sums + cache.head_dim, head_in(out, tile, i),
                     [inverse = 1 / total.mass[i]](float x) { return x * inverse; });
    }
  }
};

void check_pages(const Attention& job) {
  const Step& step = job.step;
  for (int s = 0; s < step.sequence_count; ++s) {
    const int64_t length = int64_t(step.cached[s]) + step.offsets[s + 1] - step.offsets[s];
    if (step.cached[s] < 0 || length > int64_t(step.table_width) * kPageTokens) {
      throw std::invalid_argument("a sequence is longer than its page table");
    }
    for (int position = 0; position < length; position += kPageTokens) {
      if (unsigned(job.page_of(s, position)) >= unsigned(job.cache.pages)) {
        throw std::invalid_argument("a page is outside the cache");
      }
    }
  }
}

}  // namespace

void attend(const Team& team, const Kernels& kernels, AttentionScratch& scratch, const Step& step,
            const KvCache& cache, float scale, Rows q, Rows k, Rows v, Rows out) {
  const Attention job{kernels, step, cache, scale, q, k, v, out};
  check_pages(job);
  team.each_row(step.token_count, [&](int token) { job.remember(token); });

  std::vector<QueryTile>& tiles = scratch.tiles;
  const int segments = job.cut_into(tiles), tile_count = int(tiles.size());
  int widest = 0;
  for (const QueryTile& tile : tiles) widest = std::max(widest, tile.count);

  // Each thread has room for a tile's queries and two partial results. With few tiles, as in
  // decoding, threads share the segments too, and each segment needs room for its result.
  const bool split = tile_count < 8 * team.size() && segments > tile_count;
  const size_t slot_size = Partial::floats(widest, cache.padded_dim);
  float* slots = scratch.partials.fit((3 * team.size() + (split ? segments : 0)) * slot_size);
  const auto partial = [&](int slot) {
    return Partial(slots + slot * slot_size, widest, cache.padded_dim);
  };
  const auto queries_of = [&](const QueryTile& tile, int thread) {
    float* queries = slots + 3 * thread * slot_size;
    job.gather_queries(tile, queries);
    return queries;
  };

  if (!split) {
    return team.each(tile_count, [&](int index, int thread) {
      const QueryTile& tile = tiles[index];
      const float* queries = queries_of(tile, thread);
      const Partial total = partial(3 * thread + 1), next = partial(3 * thread + 2);
      job.attend_segment(tile, queries, 0, total);
      for (int s = 1; s < tile.segments; ++s) {
        job.attend_segment(tile, queries, s, next);
        job.merge(tile, s, next, total);
      }
      job.normalize(tile, total);
    });
  }

  const int shared = 3 * team.size();
  team.each(segments, [&](int index, int thread) {
    const QueryTile& tile = *std::partition_point(tiles.begin(), tiles.end(), [&](const auto& t) {
      return t.first_segment + t.segments <= index;
    });
    job.attend_segment(tile, queries_of(tile, thread), index - tile.first_segment,
                       partial(shared + index));
  });
  team.each(tile_count, [&](int index, int) {
    const QueryTile& tile = tiles[index];
    const int first = shared + tile.first_segment;
    for (int s = 1; s < tile.segments; ++s) job.merge(tile, s, partial(first + s), partial(first));
    job.normalize(tile, partial(first));
  });
}

}  // namespace mlxcel
