#include "attention/band.h"

#include <gtest/gtest.h>

namespace treadle::attention {
namespace {

bool is_visible(Masking masking, int queries, int keys, int query, int key) {
  if (masking == Masking::none) return true;
  return key <= (masking == Masking::causal_top_left ? query : query + keys - queries);
}

TEST(Band, EndsEachRowWhereItsVisibleKeysEnd) {
  for (const Masking masking :
       {Masking::none, Masking::causal_bottom_right, Masking::causal_top_left}) {
    for (int queries = 0; queries < 12; ++queries) {
      for (int keys = 0; keys < 12; ++keys) {
        for (int query = 0; query < queries; ++query) {
          int end = 0;
          while (end < keys && is_visible(masking, queries, keys, query, end)) ++end;
          ASSERT_EQ(Band::of(masking, queries, keys).key_end(query), end);
        }
      }
    }
  }
}

}  // namespace
}  // namespace treadle::attention
