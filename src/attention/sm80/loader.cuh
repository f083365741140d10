// Brings a block's queries, keys and values to shared memory.
#pragma once

#include <cstdint>

#include "attention/sm80/work.cuh"
#include "cuda/copy.cuh"

namespace treadle::attention::sm80 {

// It reads no padding and no key outside the band of the tile's queries, since those may hold NaN.
template <Shape shape>
class Loader {
 public:
  __device__ Loader(const Arguments& arguments, Shared<shape>& shared, const Work& work)
      : problem_(arguments.problem),
        in_chunks_(arguments.in_chunks),
        shared_(shared),
        key_begin_(work.tile.band.key_begin(0)),
        key_end_(work.tile.live > 0 ? work.tile.band.key_end(work.tile.live - 1) : 0),
        keys_(first_key(arguments, problem_.k, work), problem_.k.row_stride, problem_.head_dim),
        values_(
            first_key(arguments, problem_.v, work) + work.first_channel * problem_.v.channel_stride,
            problem_.v.row_stride, problem_.value_dim - work.first_channel) {}

  // The tile's queries see no key outside these.
  __device__ __forceinline__ int key_begin() const { return key_begin_; }
  __device__ __forceinline__ int key_end() const { return key_end_; }

  __device__ __forceinline__ void copy_queries(const Work& work) const {
    const View& q = problem_.q;
    const Reader<typename Shared<shape>::Queries> reader(
        q.at<uint16_t>(work.tile.batch, work.tile.queries.first, work.head), q.row_stride,
        problem_.head_dim);
    copy(shared_.queries, reader, {0, work.tile.live}, q, in_chunks_.q);
  }

  // Moves on by so many keys. It begins at the sequence's first.
  __device__ __forceinline__ void slide(int rows) {
    keys_.slide(rows);
    values_.slide(rows);
  }

  // `key` is where it stands. For a plain kernel that is not before `key_begin`.
  __device__ __forceinline__ void copy_keys(int key, int stage) const {
    copy(shared_.keys[stage], keys_, rows_from(key), problem_.k, in_chunks_.k);
  }

  __device__ __forceinline__ void copy_values(int key, int stage) const {
    copy(shared_.values[stage], values_, rows_from(key), problem_.v, in_chunks_.v);
  }

 private:
  template <class Tile>
  using Reader = cuda::TileReader<shape.threads(), Tile>;

  __device__ __forceinline__ static const uint16_t* first_key(const Arguments& arguments,
                                                              const View& view, const Work& work) {
    return view.at<uint16_t>(work.tile.batch, work.tile.keys.first,
                             work.head / arguments.group_size);
  }

  __device__ __forceinline__ cuda::RowRange rows_from(int key) const {
    return {shape.general ? key_begin_ - key : 0, key_end_ - key};
  }

  template <class Tile>
  __device__ __forceinline__ static void copy(Tile& tile, const Reader<Tile>& reader,
                                              cuda::RowRange rows, const View& view,
                                              bool in_chunks) {
    if (!shape.general || in_chunks) {
      reader.start_copy(tile, rows);
    } else {
      reader.gather(tile, rows, view.channel_stride);
    }
  }

  const Problem& problem_;
  const InChunks& in_chunks_;
  Shared<shape>& shared_;
  const int key_begin_;
  const int key_end_;
  Reader<typename Shared<shape>::Keys> keys_;
  Reader<typename Shared<shape>::Values> values_;
};

}  // namespace treadle::attention::sm80
