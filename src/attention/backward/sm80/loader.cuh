// Brings a block's keys and values, and each step's queries, to shared memory.
#pragma once

#include <cstdint>

#include "attention/backward/sm80/work.cuh"
#include "cuda/copy.cuh"

namespace treadle::attention::backward::sm80 {

// Rows that take part in none of the block's scores may hold NaN. They are not read, and are zero.
template <Shape shape>
class Loader {
 public:
  __device__ Loader(const Arguments& arguments, Shared<shape>& shared)
      : arguments_(arguments), forward_(arguments.problem.forward), shared_(shared) {}

  __device__ __forceinline__ void copy_keys(const KeyTile& tile, int kv_head) const {
    const cuda::RowRange rows{tile.key_begin - tile.first_key, tile.key_end - tile.first_key};
    const Place place{tile.batch, tile.keys.first, kv_head};
    copy(shared_.k, forward_.k, place, rows, forward_.head_dim, arguments_.in_chunks.k);
    copy(shared_.v, forward_.v, place, rows, forward_.value_dim, arguments_.in_chunks.v);
  }

  __device__ __forceinline__ void copy_queries(const KeyTile& tile, int query, int head) const {
    const cuda::RowRange rows{tile.query_begin - query, tile.query_end - query};
    const Place place{tile.batch, tile.queries.first + query, head};
    copy(shared_.q, forward_.q, place, rows, forward_.head_dim, arguments_.in_chunks.q);
    copy(shared_.d_out, arguments_.problem.d_out, place, rows, forward_.value_dim,
         arguments_.in_chunks.d_out);

    // A word to a thread. With zeros, a row has finite weights and no gradients.
    constexpr int words = sizeof(RowTerms) / sizeof(float);
    static_assert(shape.query_rows * words <= shape.threads());
    const Scratch& scratch = arguments_.scratch;
    const RowTerms* const terms = scratch.terms + scratch.index(place.batch, place.row, head);
    const int row = threadIdx.x % shape.threads() / words;
    if (row < shape.query_rows) {
      cuda::start_word_copy(cuda::shared_address(shared_.terms) + threadIdx.x * sizeof(float),
                            reinterpret_cast<const float*>(terms) + threadIdx.x,
                            (row < rows.begin) | (row >= rows.end));
    }
  }

 private:
  struct Place {
    int batch, row, head;
  };

  template <class Tile>
  __device__ __forceinline__ static void copy(Tile& tile, const View& view, Place place,
                                              cuda::RowRange rows, int channels, bool in_chunks) {
    const cuda::TileReader<shape.threads(), Tile> reader(
        view.at<uint16_t>(place.batch, place.row, place.head), view.row_stride, channels);
    if (!shape.general || in_chunks) {
      reader.start_copy(tile, rows);
    } else {
      reader.gather(tile, rows, view.channel_stride);
    }
  }

  const Arguments& arguments_;
  const attention::Problem& forward_;
  Shared<shape>& shared_;
};

}  // namespace treadle::attention::backward::sm80
