// A warpgroup that multiplies one slab of each tile: transpose(out) = transpose(b) * transpose(a).
#pragma once

#include "matmul/thin/writer.cuh"

namespace treadle::matmul::thin {

template <class Element, int width>
class Consumer {
 public:
  __device__ Consumer(const Arguments& arguments, Shared& shared, Share share, int slab)
      : arguments_(arguments),
        division_(arguments.division),
        shared_(shared),
        share_(share),
        slab_(slab) {}

  __device__ __forceinline__ void run() {
    const Writer<width> writer(arguments_, shared_, share_.split, slab_);
    cuda::wait_for_previous_kernel();

#pragma unroll 1
    for (int index = share_.first_tile; index < division_.tiles; index += division_.clusters) {
      const Tile tile(arguments_, index);
      const bool is_last = index + division_.clusters >= division_.tiles;
      writer.prefetch_bias(tile);
      Sums<width> sums;
      sums.clear();
      if (arguments_.b_by_rows) {
        multiply<true>(sums, is_last);
      } else {
        multiply<false>(sums, is_last);
      }
      writer.write(sums, tile);
    }
  }

 private:
  // Memory is the limit, so a stage goes back to the producer as soon as it has been read.
  template <bool b_by_rows>
  __device__ __forceinline__ void multiply(Sums<width>& sums, bool is_last) {
    const int early_steps = is_last ? arguments_.early_steps : 0;
#pragma unroll 1
    for (int left = division_.steps_of(share_.split); left > 0; --left) {
      if (left <= early_steps) cuda::allow_next_kernel();
      const unsigned char* source = shared_.ring() + at_.stage * division_.stage_bytes();
      shared_.full[at_.stage].wait(at_.parity);
      pin(sums);
#pragma unroll 1
      for (int panel = 0; panel < division_.panels; ++panel, source += division_.panel_bytes) {
        start_panel<b_by_rows>(sums, reinterpret_cast<const Slab*>(source));
      }
      wait_for_product<0>(sums);
      if (elect_one()) shared_.empty[at_.stage].arrive();
      at_.advance(division_.stages);
    }
  }

  template <bool b_by_rows>
  __device__ __forceinline__ void start_panel(Sums<width>& sums, const Slab* slabs) const {
    const Slab& b = slabs[slab_];
    const auto& a = *reinterpret_cast<const Rows<width>*>(slabs + division_.slabs);
    begin_products();
#pragma unroll
    for (int k = 0; k < panel_depth; k += wgmma_depth) {
      Wgmma<width>::template issue<Element, true, false, b_by_rows>(
          sums.values, b_by_rows ? describe(b, k, 0) : describe(b, 0, k), describe(a, 0, k));
    }
    commit_product();
  }

  const Arguments& arguments_;
  const Division& division_;
  Shared& shared_;
  Share share_;
  int slab_;
  Position at_;
};

}  // namespace treadle::matmul::thin
