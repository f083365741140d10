// The queue in the workspace from which blocks take tiles.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/sm90/schedule.h"
#include "core/context.h"

namespace treadle::attention::sm90 {

// The slots, if any, follow it in memory.
struct alignas(Span) Queue {
  unsigned taken;  // tiles beyond each block's first, which is that of its index
  unsigned tiles;  // of a batch with slots

  TREADLE_HOST_DEVICE static Span* slots(Queue* queue) {
    return reinterpret_cast<Span*>(queue + 1);
  }

  static constexpr size_t bytes(int64_t slots) { return sizeof(Queue) + slots * sizeof(Span); }
};

void prepare_queue_kernels();

// Enqueues a kernel that sets the queue up and checks offsets and lengths. It fills at most
// `capacity` slots.
void open_queue(Queue* queue, const Schedule& schedule, int capacity, const Launch& launch);

}  // namespace treadle::attention::sm90
