#include "attention/band.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

namespace treadle::attention {
namespace {

// The definition, in 64 bits.
bool is_visible(const Masking& masking, int queries, int keys, int start, int query, int key) {
  const int64_t diagonal =
      int64_t{query} + masking.shift + (masking.top_left ? 0 : int64_t{keys} - queries);
  return key >= start && key >= diagonal - masking.left && key <= diagonal + masking.right;
}

std::vector<Masking> maskings(const std::vector<int64_t>& sides, const std::vector<int>& shifts) {
  std::vector<Masking> all;
  for (const int64_t left : sides) {
    for (const int64_t right : sides) {
      for (const int shift : shifts) {
        all.push_back({left, right, shift, false});
        all.push_back({left, right, shift, true});
      }
    }
  }
  return all;
}

bool row_is_right(const Masking& masking, int queries, int keys, int start, int query,
                  const std::vector<int>& sampled_keys) {
  const Band band = Band::of(masking, queries, keys, start);
  const int begin = band.key_begin(query);
  const int end = band.key_end(query);
  const Band later = band.from(query / 2);
  bool right = 0 <= begin && begin <= end && end <= keys && begin <= band.key_begin(query + 1) &&
               end <= band.key_end(query + 1) && later.key_begin(query - query / 2) == begin &&
               later.key_end(query - query / 2) == end;
  for (const int key : sampled_keys) {
    const bool expected = key < keys && is_visible(masking, queries, keys, start, query, key);
    right = right && expected == (begin <= key && key < end);
  }
  return right;
}

TEST(Band, HoldsExactlyTheVisibleKeysOfEverySmallSequence) {
  const std::vector sampled_keys{0, 1, 2, 3, 4, 5, 6, 7};
  for (const Masking& masking :
       maskings({0, 1, 2, 3, 6, 9, Masking::open}, {-9, -4, -2, -1, 0, 1, 2, 4, 9})) {
    for (int queries = 0; queries < 8; ++queries) {
      for (int keys = 0; keys < 8; ++keys) {
        for (int start = 0; start <= keys + 1; ++start) {
          for (int query = 0; query < queries; ++query) {
            ASSERT_TRUE(row_is_right(masking, queries, keys, start, query, sampled_keys))
                << "window " << masking.left << " " << masking.right << ", shift " << masking.shift
                << ", query " << query << " of " << queries << ", keys " << start << " " << keys;
          }
        }
      }
    }
  }
}

TEST(Band, DoesNotOverflowAtTheLimits) {
  const std::vector sampled_keys{0, 1, max_count / 2, max_count - 2, max_count - 1};
  const std::vector<int64_t> sides{0, max_count, int64_t{2} * max_count - 1, Masking::open};
  for (const Masking& masking : maskings(sides, {-max_count, 0, max_count})) {
    for (const int queries : {1, max_count}) {
      for (const int keys : {1, max_count}) {
        for (const int query : {0, queries / 2, queries - 1}) {
          ASSERT_TRUE(row_is_right(masking, queries, keys, 0, query, sampled_keys));
        }
      }
    }
  }
}

}  // namespace
}  // namespace treadle::attention
