// The index arithmetic of the GPU's Hadamard and gate kernels.
#include "cuda/walk.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "hadamard/cuda/tile.h"

namespace treadle {
namespace {

using Places = std::vector<Offsets<2>>;

TEST(Divisor, IsExactBesideEveryKindOfMultiple) {
  std::mt19937 random(1);  // NOLINT(cert-*): seeded on purpose
  for (int trial = 0; trial < 100000; ++trial) {
    const uint32_t power = 1U << (trial % 31);
    const auto drawn = static_cast<uint32_t>(random());
    const uint32_t last = 0x7fffffff / (1 + drawn % 3);
    for (const uint32_t divisor : {power, power + 1, 2 * power - 1, 1 + drawn % power}) {
      const uint32_t multiple = last / divisor * divisor;
      for (const uint32_t number : {0U, last, multiple, std::max(multiple, 1U) - 1}) {
        uint32_t quotient = number;
        ASSERT_EQ(cuda::Divisor(divisor).divide(quotient), number % divisor);
        ASSERT_EQ(quotient, number / divisor);
      }
    }
  }
}

// Two views of one shape, whose axes are dense, padded, reversed or far apart.
std::array<Tensor, 2> random_views(std::mt19937& random) {
  Tensor shaped{.rank = 1 + static_cast<int>(random() % max_rank)};
  for (int axis = 0; axis < shaped.rank; ++axis) {
    shaped.shape[axis] = 1 + static_cast<int64_t>(random() % 3);
  }
  shaped.shape[shaped.rank - 1] *= 4;
  std::array views{shaped, shaped};
  for (Tensor& view : views) {
    int64_t stride = 1;
    for (int axis = view.rank - 1; axis >= 0; --axis) {
      stride *= std::array{1, 1, 1, -1, 33}.at(random() % 5);
      view.stride[axis] = stride;
      stride *= view.shape[axis];
    }
  }
  return views;
}

Places places_by_index(const std::array<Tensor, 2>& views) {
  Places places(views[0].elements());
  for (size_t element = 0; element < places.size(); ++element) {
    auto rest = static_cast<int64_t>(element);
    for (int axis = views[0].rank - 1; axis >= 0; rest /= views[0].shape[axis--]) {
      for (const int view : {0, 1}) {
        places[element][view] += rest % views[0].shape[axis] * views[view].stride[axis];
      }
    }
  }
  std::ranges::sort(places);
  return places;
}

Places places_by_walking(const Loops<2>& loops, int width, int64_t most) {
  Places places;
  const auto walk_slice = [&](const cuda::Slice<2>& slice) {
    EXPECT_LE(slice.loops.elements(), most);
    EXPECT_EQ(slice.first_column % most, 0);
    const cuda::Walk<2> walk(slice.loops, width);
    for (uint32_t pack = 0; pack < walk.packs(); ++pack) {
      EXPECT_EQ(walk.place_in_row(pack), pack % (slice.loops.columns() / width));
      const Offsets<2> start = walk.locate<2>(0, pack)[1];
      for (int at = 0; at < width; ++at) {
        places.push_back({slice.origin[0] + start[0] + at * loops.column_stride(0),
                          slice.origin[1] + start[1] + at * loops.column_stride(1)});
      }
    }
  };
  cuda::for_each_slice(cuda::Slice<2>{loops}, walk_slice, most);
  std::ranges::sort(places);
  return places;
}

TEST(Walk, MeetsEveryElementOnceHoweverAxesAreMergedAndSliced) {
  std::mt19937 random(2);  // NOLINT(cert-*): seeded on purpose
  for (int trial = 0; trial < 1000; ++trial) {
    const auto views = random_views(random);
    const auto& [first, second] = views;
    const int64_t most = int64_t{4} << (trial % 10);
    const Places expected = places_by_index(views);
    for (const auto last_axis : {LastAxis::anywhere, LastAxis::innermost, LastAxis::is_row}) {
      const Loops<2> loops = merge_axes(std::array{&first, &second}, last_axis);
      if (last_axis == LastAxis::is_row) {
        ASSERT_EQ(loops.columns(), first.sizes().back());
      }
      const int width = last_axis == LastAxis::anywhere ? 1 : 4;
      ASSERT_EQ(places_by_walking(loops, width, most), expected);
    }
  }
}

template <class T>
void expect_partners_at_every_distance() {
  const auto element = [](int thread, int value) {
    const int pack = static_cast<int>(T::first_pack(thread)) + value / T::width * T::team;
    return pack * T::width + value % T::width;
  };
  std::vector<int> holders(T::threads * T::values);
  for (int thread = 0; thread < T::threads; ++thread) {
    for (int value = 0; value < T::values; ++value) {
      ++holders.at(element(thread, value));
      for (int distance = 1; distance < hadamard::max_warp_block; distance *= 2) {
        const int across = T::thread_distance(distance);
        const int within = across == 0 ? T::value_distance(distance) : 0;
        ASSERT_EQ(element(thread | across, value | within), element(thread, value) | distance);
      }
    }
  }
  EXPECT_EQ(std::ranges::count(holders, 1), std::ssize(holders));
}

TEST(HadamardTile, HoldsEachElementOnceAndFindsItsPartners) {
  expect_partners_at_every_distance<hadamard::Tile<8>>();
  expect_partners_at_every_distance<hadamard::Tile<4>>();
}

}  // namespace
}  // namespace treadle
