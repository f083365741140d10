#include "cpu/scratch.h"

#include <memory>
#include <new>
#include <vector>

namespace treadle::cpu {
namespace {

// A larger block is freed after use, so that one huge call does not hold memory for good.
#ifdef TREADLE_SANITIZE
constexpr size_t largest_kept_bytes = 0;  // a block that is lent again would hide an overrun
#else
constexpr size_t largest_kept_bytes = size_t{32} << 20;
#endif

constexpr std::align_val_t alignment{cache_line_bytes};

struct Free {
  void operator()(void* memory) const { ::operator delete(memory, alignment); }
};

struct Block {
  std::unique_ptr<void, Free> memory;
  size_t bytes = 0;
};

struct Pool {
  std::vector<Block> blocks;
  size_t lent = 0;  // the first so many are in use
};

thread_local Pool pool;

}  // namespace

void* borrow_scratch(size_t bytes) {
  if (pool.lent == pool.blocks.size()) pool.blocks.emplace_back();
  Block& block = pool.blocks[pool.lent];
  if (block.bytes < bytes) {
    block = {};
    block.memory.reset(::operator new(bytes, alignment));
    block.bytes = bytes;
  }
  ++pool.lent;
  return block.memory.get();
}

void return_scratch() noexcept {
  Block& block = pool.blocks[--pool.lent];
  if (block.bytes > largest_kept_bytes) block = {};
}

}  // namespace treadle::cpu
