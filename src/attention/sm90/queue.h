// The queue in the workspace from which blocks take tiles.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/sm90/schedule.h"
#include "core/context.h"

namespace treadle::attention::sm90 {

// A packed batch's slots follow it in memory.
struct alignas(Slot) Queue {
  unsigned taken;  // tiles beyond each block's first, which is that of its index
  unsigned tiles;  // of a packed batch

  TREADLE_HOST_DEVICE Slot* slots() { return reinterpret_cast<Slot*>(this + 1); }

  static constexpr size_t bytes(int64_t slots) { return sizeof(Queue) + slots * sizeof(Slot); }
};

void prepare_queue_kernels();

// Enqueues a kernel that sets the queue up and checks a packed batch's offsets. It fills at most
// `capacity` slots.
void open_queue(Queue* queue, const Schedule& schedule, int capacity, const Launch& launch);

}  // namespace treadle::attention::sm90
